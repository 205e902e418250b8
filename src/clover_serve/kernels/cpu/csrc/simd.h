// Vectors of LANES 32-bit numbers. Only this file knows the instruction set: the rest is written once, with
// the vector extensions that GCC and clang share.
//
// The build forbids the compiler to fuse or reorder float operations. So a number comes out the same from
// every loop that applies the same operations to it, however that loop is unrolled.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i native;
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i native;
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define PADDED(count) (CEIL_DIV(count, LANES) * LANES)

typedef float vfloat __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t vint __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t vword __attribute__((vector_size(4 * LANES), may_alias));
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * LANES)));
typedef uint32_t quad __attribute__((vector_size(16)));
typedef float float4 __attribute__((vector_size(16), may_alias));

#define CACHE_LINE 64

// Starts bringing a line into the core's second-level cache. Any address is allowed.
INLINE void prefetch(const void *base, long offset) { __builtin_prefetch((const char *)base + offset, 0, 2); }

// The same for a line that is read once. Zen then evicts it first, so that streaming the weights leaves the code
// and data between two products in the cache. Intel's cores would hold it only in the first level, which is too small.
INLINE void prefetch_once(const void *base, long offset) {
#ifdef __SSE4A__
    __builtin_prefetch((const char *)base + offset, 0, 0);
#else
    prefetch(base, offset);
#endif
}

// What every entry point returns. A call is declined if an index is out of range or memory runs out.
enum { DONE, DECLINED };

// ---- Arithmetic

INLINE vfloat splat(float x) { return x - (vfloat){0}; }

INLINE vfloat choose(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

INLINE vfloat larger(vfloat a, vfloat b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) {
#ifdef X86
    return X86(fmadd_ps)(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE float lane_sum(vfloat v) {
#if LANES == 16
    return _mm512_reduce_add_ps(v);
#else
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES / 2; lane++) sum += v[lane] + v[lane + LANES / 2];
    return sum;
#endif
}

INLINE float lane_max(vfloat v) {
#if LANES == 16
    return _mm512_reduce_max_ps(v);
#else
    float most = v[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) most = MAX(most, v[lane]);
    return most;
#endif
}

INLINE bool any_lane(vint mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((native)mask, (native)mask);
#elif LANES == 8
    return _mm256_movemask_epi8((native)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// 1.5 * 2^23. Near this number a float's last bit is worth 1, so its low bits are an integer.
#define MAGIC 12582912.0f
#define MAGIC_BITS 0x4B400000

// Good to a few units in the last place. Exactly 0 below -87.
INLINE vfloat vector_exp(vfloat x) {
    x = choose(x > 88.0f, splat(88.0f), x);
    vfloat rounded = mul_add(x, splat(1.44269504f), splat(MAGIC)), twos = rounded - MAGIC;
    // ln 2 comes in two parts, the first short enough for an exact product.
    vfloat rest = mul_add(twos, splat(2.12194440e-4f), mul_add(twos, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    vfloat sum = splat(1 / 5040.0f);
    UNROLL for (int term = 0; term < 7; term++) sum = mul_add(sum, rest, splat(taylor[term]));
    return choose(x < -87.0f, splat(0), sum * (vfloat)(((vword)rounded + 127) << 23));
}

INLINE vfloat sigmoid(vfloat x) { return 1.0f / (1.0f + vector_exp(-x)); }
INLINE vfloat silu(vfloat x) { return x / (1.0f + vector_exp(-x)); }

// ---- Float types

enum { FLOAT32, BFLOAT16, FLOAT16 };

INLINE long size_of(int type) { return type == FLOAT32 ? 4 : 2; }

// From the low 16 bits of each lane.
INLINE vfloat widen(vword bits, int type) {
    if (type == BFLOAT16) return (vfloat)(bits << 16);
    vint size = (vint)(bits & 0x7FFF);
    vfloat normal = (vfloat)((size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23)));
    vfloat subnormal = __builtin_convertvector(size, vfloat) * 0x1p-24f;
    return (vfloat)((vword)choose(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

// To the nearest 16-bit float; ties go to the even one.
INLINE vword narrow(vfloat x, int type) {
    vword bits = (vword)x, size = bits & 0x7FFFFFFF, nan = (vword)(x != x) & 0x7FFF;
    if (type == BFLOAT16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 | nan;
    vword normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vword subnormal = (vword)((vfloat)size + 0.5f) & 0x7FF;
    vfloat finite = choose((vfloat)size < 0x1p-14f, (vfloat)subnormal, (vfloat)normal);
    vfloat infinite = (vfloat)((vword){0} + 0x7C00);
    return (vword)choose((vfloat)size < 65536.0f, finite, infinite) | nan | (bits >> 16 & 0x8000);
}

INLINE vfloat round_to(vfloat x, int type) { return type == FLOAT32 ? x : widen(narrow(x, type), type); }

// Copies the ragged end of a row: fewer bytes than a vector has.
INLINE void copy_ragged(void *to, const void *from, long bytes) {
#if LANES == 16
    __mmask64 mask = (1ull << bytes) - 1;
    _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
    memcpy(to, from, bytes);
#endif
}

INLINE vword load_words(const void *from) {
    vword words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE vfloat load_whole(const void *from, int type) {
    if (type == FLOAT32) return (vfloat)load_words(from);
#if LANES == 16
    return widen((vword)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), type);
#elif LANES == 8
    return widen((vword)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), type);
#else
    vhalf halves;
    memcpy(&halves, from, sizeof halves);
    return widen(__builtin_convertvector(halves, vword), type);
#endif
}

INLINE void store_whole(void *to, int type, vfloat x) {
    vhalf halves = __builtin_convertvector(narrow(x, type), vhalf);
    if (type == FLOAT32)
        memcpy(to, &x, sizeof x);
    else
        memcpy(to, &halves, sizeof halves);
}

// Up to LANES numbers from `index` on; `left` is how many the row still has. Missing lanes are 0.
INLINE vfloat load(const void *array, int type, long index, long left) {
    if (LIKELY(left >= LANES && type == BFLOAT16))
        return load_whole((const uint16_t *)array + index, BFLOAT16);
    const char *from = (const char *)array + index * size_of(type);
    if (LIKELY(left >= LANES)) return load_whole(from, type);
    vfloat ragged = {0};
    copy_ragged(&ragged, from, left * size_of(type));
    return load_whole(&ragged, type);
}

INLINE void store(void *array, int type, long index, long left, vfloat x) {
    if (LIKELY(left >= LANES && type == BFLOAT16)) {
        store_whole((uint16_t *)array + index, BFLOAT16, x);
    } else if (LIKELY(left >= LANES)) {
        store_whole((char *)array + index * size_of(type), type, x);
    } else {
        vfloat ragged;
        store_whole(&ragged, type, x);
        copy_ragged((char *)array + index * size_of(type), &ragged, left * size_of(type));
    }
}

// Writes a cache line that nobody reads soon, without fetching it first. End a run of these with `finish_streaming`.
INLINE void stream_line(void *line, const void *from) {
#ifdef X86
    UNROLL for (int i = 0; i < CACHE_LINE / 4; i += LANES)
        X86(stream_ps)((float *)line + i, (vfloat)load_words((const float *)from + i));
#else
    memcpy(line, from, CACHE_LINE);
#endif
}

INLINE void finish_streaming(void) {
#ifdef X86
    _mm_sfence();
#endif
}

// Whole rows. `load_row` pads the last vector with zeros.
void load_row(vfloat *row, const void *array, int type, long index, long count);
void store_row(void *array, int type, long index, long count, const vfloat *row);
float load_one(const void *array, int type, long index);
float dot(const vfloat *a, const vfloat *b, long count);
void rms_norm(vfloat *row, long count, const float *weight, float eps);

// ---- Transposition

// Transposes each 4 x 4 square of words that the four vectors hold side by side.
INLINE void transpose_squares(vword v[4]) {
#ifdef X86
    native a = X86(unpacklo_epi32)((native)v[0], (native)v[1]);
    native b = X86(unpackhi_epi32)((native)v[0], (native)v[1]);
    native c = X86(unpacklo_epi32)((native)v[2], (native)v[3]);
    native d = X86(unpackhi_epi32)((native)v[2], (native)v[3]);
    v[0] = (vword)X86(unpacklo_epi64)(a, c), v[1] = (vword)X86(unpackhi_epi64)(a, c);
    v[2] = (vword)X86(unpacklo_epi64)(b, d), v[3] = (vword)X86(unpackhi_epi64)(b, d);
#else
    vword a = v[0], b = v[1], c = v[2], d = v[3];
    UNROLL for (int word = 0; word < 4; word++) v[word] = (vword){a[word], b[word], c[word], d[word]};
#endif
}

// Reads 4 words from each of LANES rows. Lane r of words[j] is word j of row r.
INLINE void load_columns(vword words[4], const uint8_t *rows, long stride) {
    UNROLL for (int row = 0; row < 4; row++) {
        const uint8_t *from = rows + row * stride;
#define QUAD(square) _mm_loadu_si128((const __m128i *)(from + 4 * square * stride))
#if LANES == 16
        native v = _mm512_inserti32x4(_mm512_castsi128_si512(QUAD(0)), QUAD(1), 1);
        words[row] = (vword)_mm512_inserti32x4(_mm512_inserti32x4(v, QUAD(2), 2), QUAD(3), 3);
#elif LANES == 8
        words[row] = (vword)_mm256_inserti128_si256(_mm256_castsi128_si256(QUAD(0)), QUAD(1), 1);
#else
        memcpy(&words[row], from, sizeof(quad));
#endif
    }
    transpose_squares(words);
}

// The sum of each of four vectors' lanes.
INLINE float4 four_sums(const vfloat v[4]) {
    vword words[4] = {(vword)v[0], (vword)v[1], (vword)v[2], (vword)v[3]};
    transpose_squares(words);
    vfloat squares = ((vfloat)words[0] + (vfloat)words[1]) + ((vfloat)words[2] + (vfloat)words[3]);
    const float4 *parts = (const float4 *)&squares;
    float4 sums = parts[0];
    UNROLL for (int part = 1; part < LANES / 4; part++) sums += parts[part];
    return sums;
}

// Each lane's low byte, in the first LANES bytes.
INLINE quad low_bytes(vword words) {
#if LANES == 16
    return (quad)_mm512_cvtepi32_epi8((native)words);
#elif LANES == 8
    native halves = _mm256_shuffle_epi8((native)words, _mm256_set1_epi32(0x0C080400));
    return (quad)_mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
    words &= 0xFF;
    return (quad){words[0] | words[1] << 8 | words[2] << 16 | words[3] << 24};
#endif
}

// Replaces each byte, which is below 16, by its entry in the table.
INLINE vword look_up(const uint8_t table[16], vword bytes) {
#if LANES == 16
    native entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vword)_mm512_shuffle_epi8(entries, (native)bytes);
#elif LANES == 8
    native entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vword)_mm256_shuffle_epi8(entries, (native)bytes);
#else
    uint8_t *each = (uint8_t *)&bytes;
    UNROLL for (int i = 0; i < 16; i++) each[i] = table[each[i]];
    return bytes;
#endif
}

// ---- Pairs of bfloat16

#ifdef __AVX512BF16__
#define HAS_PAIRS true

// Adds the products of each lane's two halves.
INLINE vfloat pairs_add(vfloat sums, vword a, vword b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

// Lane j of the two results holds half j of `low`, then half j of `high`.
INLINE void zip_halves(vword zipped[2], vword low, vword high) {
    vword places = (vword){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (2 * LANES << 16);
    UNROLL for (int side = 0; side < 2; side++, places += LANES * 0x10001)
        zipped[side] = (vword)_mm512_permutex2var_epi16((native)low, (native)places, (native)high);
}
#else
#define HAS_PAIRS false
#endif

// ---- Integer dot products
//
// `dots_add` multiplies each lane's 4 unsigned bytes by the 4 signed bytes of `x`. Without VNNI it adds up in 16 bits,
// which hold 8 such steps for codes below 16, and half as many for each further bit. `dots_total` then gives each
// lane's sum, and `dots_scaled` that sum times `scale`. `offset` is -MAGIC * scale, and must be exact.

// A word of memory in every lane.
INLINE vint broadcast(const int32_t *word) {
#if LANES == 8
    vint all;  // Zen's load units do this alone, where the integer form also takes an arithmetic unit
    __asm__("vbroadcastss %1, %0" : "=x"(all) : "m"(*word));
    return all;
#else
    return (vint){0} + *word;
#endif
}

#ifdef __AVX512VNNI__
#define WIDE_DOTS true

// Sums that start at MAGIC's bits are floats already, which saves converting them.
INLINE vint dots_start(void) { return (vint){0} + MAGIC_BITS; }
INLINE vint small_dots_from(int16_t start) { return dots_start() + start; }

INLINE vint dots_add(vint sums, vword codes, vint x) {
    // With the intrinsic, GCC copies the sums to another register and back at each step.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
    return sums;
}

INLINE vint dots_total(vint sums) { return sums; }

INLINE vfloat dots_scaled(vint total, float scale, float offset) {
    return mul_add((vfloat)total, splat(scale), splat(offset));
}
#else
#define WIDE_DOTS false

INLINE vint dots_start(void) { return (vint){0}; }
INLINE vint small_dots_from(int16_t start) { return (vint){0} + (uint16_t)start; }

INLINE vint dots_total(vint sums) {
#ifdef X86
    return (vint)X86(madd_epi16)((native)sums, X86(set1_epi16)(1));
#else
    return ((vint)((vword)sums << 16) >> 16) + (sums >> 16);
#endif
}

INLINE vshort multiply_pairs(vword codes, vint x) {
#ifdef X86
    return (vshort)X86(maddubs_epi16)((native)codes, (native)x);
#else
    vshort even = (vshort)((vword)x << 8) >> 8, odd = (vshort)x >> 8;
    return (vshort)(codes & 0x00FF00FF) * even + (vshort)(codes >> 8 & 0x00FF00FF) * odd;
#endif
}

INLINE vint dots_add(vint sums, vword codes, vint x) {
    sums = (vint)((vshort)sums + multiply_pairs(codes, x));
#ifdef X86
    __asm__("" : "+v"(sums));  // or GCC makes all the products first, and runs out of registers
#endif
    return sums;
}

INLINE vfloat dots_scaled(vint total, float scale, float offset) {
    return __builtin_convertvector(total, vfloat) * scale;
}
#endif
