// `multiply_tile` for NVFP4 and MXFP4. Twice a code's value is a whole number from -12 to 12, so the
// integer dot products serve here too: a code is unpacked as that number plus FP4_BIAS, and each sum starts at
// minus FP4_BIAS times its activations.
#include "fp4.h"

#define FP4_BIAS 12
#define HALF (BLOCK / 2)  // the weights of one NVFP4 scale
#define SPAN 8            // blocks that are unpacked together

static const uint8_t FP4_BIASED[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

void start_fp4_sums(Block *blocks, int count) {
    for (Block *block = blocks; block < blocks + count; block++)
        for (int half = 0; half < 2; half++) {
            int sum = 0;
            for (int i = 0; i < HALF; i++) sum += ((const int8_t *)block->codes)[half * HALF + i];
            block->starts[half] = -FP4_BIAS * sum;
        }
}

// Half the scale in each lane's low byte: an E4M3 float, or for MXFP4 a bare exponent.
INLINE vfloat half_scale(vword bytes, int group) {
    if (group == BLOCK) return (vfloat)((bytes & 0xFF) << 23) * 0.5f;
    return widen((bytes & 0x7F) << 7 | (bytes & 0x80) << 8, FLOAT16) * 128.0f;
}

void dequantize_fp4_row(float *row, const Matrix *m, long index) {
    const uint8_t *bytes = m->weight + index * (m->in / 2), *scales = m->scales + index * (m->in / m->group);
    float row_scale = load_one(m->row_scales, FLOAT32, index);
    for (int first = 0; first < m->in; first += m->group) {
        float scale = half_scale((vword){scales[first / m->group]}, m->group)[0];
        for (int column = first; column < first + m->group; column++)
            row[column] = (FP4_BIASED[bytes[column / 2] >> 4 * (column % 2) & 15] - FP4_BIAS) * scale * row_scale;
    }
}

// Some blocks of a tile, unpacked. As in any 4-bit block, each 8 columns have their even ones first.
typedef struct {
    Codes codes[SPAN];
    Pair scales[SPAN][2];
    int first, blocks;
} Span;

INLINE void unpack_side(Span *span, int side, Panel codes, Panel scales, int group, Prefetch *ahead) {
    vword words[4];
    read_words(words, &scales, span->first * BLOCK / group);
    UNROLL for (int half = 0; half < 2 * SPAN; half++) {
        int byte = half * HALF / group;
        span->scales[half / 2][half % 2][side] = half_scale(words[byte / 4] >> 8 * (byte % 4), group);
    }
    for (int block = 0; block < span->blocks; block++) {
        if (block % 2 == 0) prefetch_step(ahead);
        read_words(words, &codes, (span->first + block) * (BLOCK / 2));
        UNROLL for (int part = 0; part < BLOCK / 4; part++)
            span->codes[block][part][side] = look_up(FP4_BIASED, words[part / 2] >> 4 * (part % 2) & 0x0F0F0F0F);
    }
}

INLINE void add_span(int held, const Span *span, const void *const *inputs, Pair *sums, Prefetch *ahead) {
    Pair total[MOST_HELD];
    const Block *x[MOST_HELD];
    EACH_SUM total[i][side] = sums[i][side], x[i] = (const Block *)inputs[i] + span->first;
    for (long block = 0; block < span->blocks; block++) {
        prefetch_step(ahead);
        for (long half = 0; half < 2; half++) {
            vint dots[MOST_HELD][2];
            EACH_SUM dots[i][side] = small_dots_from(x[i][block].starts[half]);
            UNROLL for (int step = 0; step < HALF / 4; step++) EACH_SUM {
                long part = half * (HALF / 4) + step;
                vint four = broadcast(&x[i][block].codes[part]);
                dots[i][side] = dots_add(dots[i][side], span->codes[block][part][side], four);
            }
            EACH_SUM {
                vfloat product = dots_scaled(dots_total(dots[i][side]), x[i][block].scale, x[i][block].offset);
                total[i][side] = mul_add(product, span->scales[block][half][side], total[i][side]);
            }
        }
    }
    EACH_SUM sums[i][side] = total[i][side];
}

// Float inputs meet the weights' exact values.
static void add_dequantized(const Span *span, const void *const *inputs, int count, Pair *sums) {
    Pair columns[BLOCK];
    for (int block = 0; block < span->blocks; block++) {
        for (int place = 0; place < BLOCK; place++)
            for (int side = 0; side < 2; side++) {
                vint codes = (vint)(span->codes[block][place / 4][side] >> 8 * (place % 4) & 0xFF) - FP4_BIAS;
                vfloat scale = span->scales[block][place / HALF][side];
                columns[four_bit_column(place)][side] = __builtin_convertvector(codes, vfloat) * scale;
            }
        accumulate_floats(columns, BLOCK, inputs, (span->first + block) * BLOCK, count, sums);
    }
}

void multiply_fp4(
    const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, bool rounded, Pair *sums
) {
    int blocks = m->in / BLOCK, passes = rounded ? CEIL_DIV(count, HELD) : 0;
    long stride = m->in / 2, scale_stride = m->in / m->group;
    Prefetch ahead = plan_prefetch(m->weight, stride, next, blocks * (1 + passes));
    Prefetch scales_ahead = plan_prefetch(m->scales, scale_stride, next, CEIL_DIV(blocks, SPAN));
    Span span;
    for (span.first = 0; span.first < blocks; span.first += SPAN) {
        span.blocks = MIN(SPAN, blocks - span.first);
        prefetch_step(&scales_ahead);
        for (int side = 0; side < 2; side++) {
            Panel codes = panel_of(m, m->weight, stride, tile, side);
            Panel scales = panel_of(m, m->scales, scale_stride, tile, side);
            if (m->group == HALF)
                unpack_side(&span, side, codes, scales, HALF, &ahead);
            else
                unpack_side(&span, side, codes, scales, BLOCK, &ahead);
        }
        if (!rounded) add_dequantized(&span, inputs, count, sums);
        for (int i = 0, held; rounded && i < count; i += held) {
            held = next_held(count - i);
            WITH_CONSTANT(held, add_span, &span, inputs + i, sums + i, &ahead)
        }
    }
    for (int side = 0; side < 2; side++) {
        vfloat row_scales = load(m->row_scales, FLOAT32, tile.first[side], tile.rows[side]);
        for (int i = 0; i < count; i++) sums[i][side] *= row_scales;
    }
}
