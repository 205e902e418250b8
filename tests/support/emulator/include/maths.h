// Metal's mathematical functions. They are overloads and not templates, as in Metal, so that a call with
// mixed arguments, such as max(int, uint), is ambiguous here too.
#pragma once
#include "types.h"

#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define MAXFLOAT FLT_MAX
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX half(65504)
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define USHRT_MAX 65535
#define M_E_F 2.718281828f
#define M_PI_F 3.141592654f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.302585093f
#define M_LOG2E_F 1.442695041f
#define M_SQRT2_F 1.414213562f
#define M_SQRT1_2_F 0.707106781f

// The body of each is written for floats a, b and c; the narrow types round its result.
#define EMU_SCALAR1(T, name, body) EMU_INLINE T name(T x) { float a = x; return T(body); }
#define EMU_SCALAR2(T, name, body) EMU_INLINE T name(T x, T y) { float a = x, b = y; return T(body); }
#define EMU_SCALAR3(T, name, body) EMU_INLINE T name(T x, T y, T z) { float a = x, b = y, c = z; return T(body); }
#define EMU_V vec<T, N>
#define EMU_SAME_V typename enable_if<true, vec<T, N>>::type
#define EMU_VECTOR1(name) \
  template <class T, int N> EMU_INLINE EMU_V name(EMU_V a) { using V = EMU_V; EMU_EACH(V, name(a[i])) }
#define EMU_VECTOR2(name) \
  template <class T, int N> EMU_INLINE EMU_V name(EMU_V a, EMU_SAME_V b) { using V = EMU_V; EMU_EACH(V, name(a[i], b[i])) }
#define EMU_VECTOR3(name) \
  template <class T, int N> EMU_INLINE EMU_V name(EMU_V a, EMU_SAME_V b, EMU_SAME_V c) { \
    using V = EMU_V; EMU_EACH(V, name(a[i], b[i], c[i])) }

#define EMU_MATHS(F) \
  F(1, abs, __builtin_fabsf(a)) F(1, fabs, __builtin_fabsf(a)) F(1, sqrt, __builtin_sqrtf(a)) \
  F(1, rsqrt, 1 / __builtin_sqrtf(a)) F(1, exp, __builtin_expf(a)) F(1, exp2, __builtin_exp2f(a)) \
  F(1, exp10, __builtin_powf(10, a)) F(1, log, __builtin_logf(a)) F(1, log2, __builtin_log2f(a)) \
  F(1, log10, __builtin_log10f(a)) F(1, sin, __builtin_sinf(a)) F(1, cos, __builtin_cosf(a)) \
  F(1, tan, __builtin_tanf(a)) F(1, tanh, __builtin_tanhf(a)) F(1, sinh, __builtin_sinhf(a)) \
  F(1, cosh, __builtin_coshf(a)) F(1, atan, __builtin_atanf(a)) F(1, floor, __builtin_floorf(a)) \
  F(1, ceil, __builtin_ceilf(a)) F(1, round, __builtin_roundf(a)) F(1, rint, __builtin_rintf(a)) \
  F(1, trunc, __builtin_truncf(a)) F(1, fract, a - __builtin_floorf(a)) \
  F(2, max, __builtin_fmaxf(a, b)) F(2, fmax, __builtin_fmaxf(a, b)) F(2, min, __builtin_fminf(a, b)) \
  F(2, fmin, __builtin_fminf(a, b)) F(2, pow, __builtin_powf(a, b)) F(2, powr, __builtin_powf(a, b)) \
  F(2, fmod, __builtin_fmodf(a, b)) F(2, divide, a / b) F(2, atan2, __builtin_atan2f(a, b)) \
  F(3, fma, __builtin_fmaf(a, b, c)) F(3, max3, max(max(a, b), c)) F(3, min3, min(min(a, b), c))

// MLX adds no bfloat overloads for these.
#define EMU_COMMON(F) \
  F(1, saturate, min(max(a, 0.0f), 1.0f)) F(1, sign, float((a > 0) - (a < 0))) F(2, step, float(b >= a)) \
  F(2, copysign, __builtin_copysignf(a, b)) F(3, clamp, min(max(a, b), c)) F(3, mix, a + (b - a) * c)

#define EMU_FLOAT(n, name, body) EMU_SCALAR##n(float, name, body)
#define EMU_VECTOR(n, name, body) EMU_VECTOR##n(name)
#define EMU_HALF(n, name, body) EMU_SCALAR##n(half, name, body)
#define EMU_BFLOAT(n, name, body) EMU_SCALAR##n(bfloat, name, body)

namespace metal {

#define EMU_INTEGER(T) \
  constexpr T min(T a, T b) { return a < b ? a : b; } \
  constexpr T max(T a, T b) { return a < b ? b : a; } \
  constexpr T clamp(T a, T low, T high) { return min(max(a, low), high); } \
  constexpr T abs(T a) { return a < 0 ? -a : a; } \
  constexpr T select(T a, T b, bool pick_b) { return pick_b ? b : a; } \
  constexpr T popcount(T a) { return __builtin_popcountg((__make_unsigned(T))a); } \
  constexpr T clz(T a) { return __builtin_clzg((__make_unsigned(T))a, int(8 * sizeof(T))); } \
  constexpr T ctz(T a) { return __builtin_ctzg((__make_unsigned(T))a, int(8 * sizeof(T))); } \
  constexpr T mulhi(T a, T b) { return __int128(a) * b >> 8 * sizeof(T); } \
  constexpr T rotate(T a, T by) { \
    unsigned __int128 bits = (__make_unsigned(T))a; \
    return (bits << 8 * sizeof(T) | bits) << by % (8 * sizeof(T)) >> 8 * sizeof(T); \
  } \
  constexpr T extract_bits(T a, uint offset, uint bits) { \
    return bits ? T(a << (8 * sizeof(T) - offset - bits)) >> (8 * sizeof(T) - bits) : 0; \
  }
EMU_INTEGER(int8_t) EMU_INTEGER(uchar) EMU_INTEGER(short) EMU_INTEGER(ushort)
EMU_INTEGER(int) EMU_INTEGER(uint) EMU_INTEGER(long) EMU_INTEGER(ulong)

EMU_MATHS(EMU_FLOAT) EMU_MATHS(EMU_HALF) EMU_MATHS(EMU_BFLOAT) EMU_MATHS(EMU_VECTOR)
EMU_COMMON(EMU_FLOAT) EMU_COMMON(EMU_HALF) EMU_COMMON(EMU_VECTOR)
namespace fast { EMU_MATHS(EMU_FLOAT) EMU_MATHS(EMU_BFLOAT) EMU_MATHS(EMU_VECTOR) }
namespace precise { EMU_MATHS(EMU_FLOAT) EMU_MATHS(EMU_BFLOAT) EMU_MATHS(EMU_VECTOR) }

#define EMU_PREDICATE(name) \
  EMU_INLINE bool name(float a) { return __builtin_##name(a); } \
  template <class T, int N> vec<bool, N> name(EMU_V a) { using V = vec<bool, N>; EMU_EACH(V, name(a[i])) }
EMU_PREDICATE(isnan) EMU_PREDICATE(isinf) EMU_PREDICATE(isfinite) EMU_PREDICATE(signbit)

constexpr float select(float a, float b, bool pick_b) { return pick_b ? b : a; }
constexpr half select(half a, half b, bool pick_b) { return pick_b ? b : a; }
template <class T, int N> EMU_V select(EMU_V a, EMU_SAME_V b, vec<bool, N> pick_b) {
  using V = EMU_V;
  EMU_EACH(V, pick_b[i] ? b[i] : a[i])
}

template <class T, int N, bool P, bool Q> requires(__is_same(T, float) || __is_same(T, half))
EMU_INLINE T dot(emu_::Vector<T, N, P> a, emu_::Vector<T, N, Q> b) {
  T sum = a.x * b.x;
  for (int i = 1; i < N; i++) sum += a[i] * b[i];
  return sum;
}
template <int N> bool any(vec<bool, N> a) {
  for (int i = 0; i < N; i++) if (a[i]) return true;
  return false;
}
template <int N> bool all(vec<bool, N> a) { return !any(!a); }

EMU_INLINE float ldexp(float a, int exponent) { return __builtin_ldexpf(a, exponent); }
EMU_INLINE float sincos(float a, float& cosine) { return cosine = cos(a), sin(a); }
namespace fast { using metal::sincos; }
namespace precise { using metal::sincos; }

template <class T> struct numeric_limits {
  static constexpr T max() { return T(T(-1) < 0 ? ~0ul >> (65 - 8 * sizeof(T)) : ~0ul); }
  static constexpr T min() { return T(~max()); }
  static constexpr T lowest() { return min(); }
};
#define EMU_LIMITS(T, largest, smallest, step) \
  template <> struct numeric_limits<T> { \
    static constexpr T max() { return T(largest); } \
    static constexpr T min() { return T(smallest); } \
    static constexpr T lowest() { return T(-largest); } \
    static constexpr T epsilon() { return T(step); } \
    static constexpr T infinity() { return T(INFINITY); } \
    static constexpr T quiet_NaN() { return T(NAN); } \
  };
EMU_LIMITS(float, FLT_MAX, FLT_MIN, FLT_EPSILON)
EMU_LIMITS(half, 65504.0f, 0x1p-14f, 0x1p-10f)
EMU_LIMITS(bfloat, 0x1.fep127f, FLT_MIN, 0x1p-7f)

}  // namespace metal
