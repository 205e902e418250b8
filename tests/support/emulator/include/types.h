// Metal's address spaces, scalars and vectors, with its rules for converting between them.
#pragma once
#include "runtime.h"

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
#define METAL_FUNC EMU_INLINE
#define __METAL_VERSION__ 310

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
#define half _Float16  // a keyword in Metal, so no variable can take the name
constexpr half operator""h(long double value) { return half(value); }

namespace emu_ {

template <class T> struct Space { static constexpr u32 id = 0; using Plain = T; };
template <class T> struct Space<device T> { static constexpr u32 id = DEVICE; using Plain = T; };
template <class T> struct Space<__attribute__((address_space(2))) T> { static constexpr u32 id = CONSTANT; using Plain = T; };
template <class T> struct Space<threadgroup T> { static constexpr u32 id = THREADGROUP; using Plain = T; };

template <class T> using Plain = __remove_cv(typename Space<T>::Plain);
template <class Stored, class T> concept StoredAs = Space<Stored>::id != 0 && __is_same(Plain<Stored>, T);

// C++ copies a class only within its own address space. These two cross over, as one checked access.
template <class Stored> EMU_INLINE void load(Plain<Stored>* to, Stored* from) {
  using T = Plain<Stored>;
  __builtin_memcpy(to, access(u64(from), Space<Stored>::id, sizeof(T), alignof(T), false, false), sizeof(T));
}

template <class Stored> EMU_INLINE void store(Stored* to, Plain<Stored> value) {
  using T = Plain<Stored>;
  if constexpr (Space<Stored>::id == 0) *to = value;
  else __builtin_memcpy(access(u64(to), Space<Stored>::id, sizeof(T), alignof(T), true, false), &value, sizeof(T));
}

}  // namespace emu_

#define EMU_STORABLE(Type) \
  Type() = default; \
  template <emu_::StoredAs<Type> S> EMU_INLINE Type(S& stored) { emu_::load(this, &stored); } \
  template <class S> requires(!__is_const(S)) EMU_INLINE S& operator=(this S& self, Type value) { \
    emu_::store(&self, value); \
    return self; \
  }

struct bfloat {
  ushort emu_bits;

  EMU_STORABLE(bfloat)
  explicit constexpr bfloat(float value) : emu_bits(0x7fc0) {
    uint bits = __builtin_bit_cast(uint, value);
    if (value == value) emu_bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  constexpr operator float(this bfloat self) { return __builtin_bit_cast(float, uint(self.emu_bits) << 16); }
  friend constexpr bfloat operator-(bfloat a) { return bfloat(-float(a)); }

// With another bfloat or an integer the result is a bfloat. With a float, the conversion above applies.
#define EMU_OPERATOR(op) \
  friend constexpr bfloat operator op(bfloat a, bfloat b) { return bfloat(float(a) op float(b)); } \
  template <class I> requires(__is_integral(I)) friend constexpr bfloat operator op(bfloat a, I b) { return a op bfloat(b); } \
  template <class I> requires(__is_integral(I)) friend constexpr bfloat operator op(I a, bfloat b) { return bfloat(a) op b; } \
  template <class S> constexpr void operator op##=(this S& self, bfloat b) { self = bfloat(self) op b; }
  EMU_OPERATOR(+) EMU_OPERATOR(-) EMU_OPERATOR(*) EMU_OPERATOR(/)
#undef EMU_OPERATOR
};

namespace emu_ {

template <class T> concept Integer = __is_integral(T);
template <class T> concept Floating = __is_same(T, float) || __is_same(T, half) || __is_same(T, bfloat);
template <class T> concept Scalar = Integer<T> || Floating<T>;

template <class T, int N> struct Components;
template <class T> struct Components<T, 2> { T x, y; };
template <class T> struct Components<T, 3> { T x, y, z; };
template <class T> struct Components<T, 4> { T x, y, z, w; };

template <class T> constexpr int width = 1;
template <class T, int N, bool Packed> struct Vector;
template <class T, int N, bool Packed> constexpr int width<Vector<T, N, Packed>> = N;

template <class T, int N, bool Packed>
struct alignas(sizeof(T) * (Packed ? 1 : N == 3 ? 4 : N)) Vector : Components<T, N> {
  using Value = Vector<T, N, false>;
  using Mask = Vector<bool, N, false>;

  EMU_STORABLE(Vector)
  template <Scalar U> explicit(!__is_convertible(U, T)) constexpr Vector(U value) {
    for (int i = 0; i < N; i++) (*this)[i] = T(value);
  }
  template <class U, bool P> explicit(!__is_same(U, T)) constexpr Vector(Vector<U, N, P> other) {
    for (int i = 0; i < N; i++) (*this)[i] = T(other[i]);
  }
  template <class... Parts> requires(sizeof...(Parts) > 1 && (width<Parts> + ...) == N)
  constexpr Vector(Parts... parts) {
    int next = 0;
    (emu_append(next, parts), ...);
  }
  constexpr void emu_append(int& next, T part) { (*this)[next++] = part; }
  template <int M, bool P> constexpr void emu_append(int& next, Vector<T, M, P> part) {
    for (int i = 0; i < M; i++) (*this)[next++] = part[i];
  }

  template <class S> EMU_INLINE constexpr auto& operator[](this S&& self, int i) {
    if (u32(i) >= N) fail(TRAP, ~0ul);
    if constexpr (N > 3) if (i == 3) return self.w;
    if constexpr (N > 2) if (i == 2) return self.z;
    return i == 1 ? self.y : self.x;
  }

#define EMU_SWIZZLE(name, ...) \
  constexpr auto emu_get_##name(this Vector self) { return self.template emu_pick<__VA_ARGS__>(); } \
  template <class S, class V> constexpr void emu_put_##name(this S& self, V value) { \
    decltype(self.emu_get_##name()) parts = value; \
    int next = 0, places[] = {__VA_ARGS__}; \
    for (int place : places) self[place] = parts[next++]; \
  } \
  __declspec(property(get = emu_get_##name, put = emu_put_##name)) int name;
  template <int... I> constexpr auto emu_pick() const {
    static_assert(((I < N) && ...), "the vector has no such component");
    return Vector<T, sizeof...(I), false>((*this)[I]...);
  }
  EMU_SWIZZLE(xy, 0, 1) EMU_SWIZZLE(zw, 2, 3) EMU_SWIZZLE(xz, 0, 2) EMU_SWIZZLE(yw, 1, 3) EMU_SWIZZLE(yx, 1, 0)
  EMU_SWIZZLE(yz, 1, 2) EMU_SWIZZLE(xyz, 0, 1, 2) EMU_SWIZZLE(yzw, 1, 2, 3) EMU_SWIZZLE(wzyx, 3, 2, 1, 0)
#undef EMU_SWIZZLE

#define EMU_EACH(Result, expression) \
  Result result; \
  _Pragma("unroll") for (int i = 0; i < N; i++) result[i] = expression; \
  return result;
#define EMU_OPERATOR(op) \
  friend EMU_INLINE constexpr Value operator op(Vector a, Vector b) { EMU_EACH(Value, a[i] op b[i]) } \
  template <class S> EMU_INLINE constexpr void operator op##=(this S& self, Value b) { self = Value(self) op b; }
#define EMU_COMPARISON(op) friend constexpr Mask operator op(Vector a, Vector b) { EMU_EACH(Mask, a[i] op b[i]) }
  EMU_OPERATOR(+) EMU_OPERATOR(-) EMU_OPERATOR(*) EMU_OPERATOR(/) EMU_OPERATOR(%)
  EMU_OPERATOR(&) EMU_OPERATOR(|) EMU_OPERATOR(^) EMU_OPERATOR(<<) EMU_OPERATOR(>>)
  EMU_COMPARISON(==) EMU_COMPARISON(!=) EMU_COMPARISON(<) EMU_COMPARISON(<=) EMU_COMPARISON(>) EMU_COMPARISON(>=)
  EMU_COMPARISON(&&) EMU_COMPARISON(||)
  friend constexpr Value operator-(Vector a) { EMU_EACH(Value, -a[i]) }
  friend constexpr Value operator~(Vector a) { EMU_EACH(Value, ~a[i]) }
  friend constexpr Mask operator!(Vector a) { EMU_EACH(Mask, !a[i]) }
#undef EMU_OPERATOR
#undef EMU_COMPARISON
};

}  // namespace emu_

namespace metal {
template <class T, int N> using vec = emu_::Vector<T, N, false>;
template <class T, int N> using packed_vec = emu_::Vector<T, N, true>;

template <class T, T V> struct integral_constant { static constexpr T value = V; };
template <bool V> using bool_constant = integral_constant<bool, V>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <class A, class B> struct is_same : bool_constant<__is_same(A, B)> {};
template <class A, class B> constexpr bool is_same_v = __is_same(A, B);
template <class T> constexpr bool is_integral_v = emu_::Integer<T>;
template <class T> constexpr bool is_floating_point_v = emu_::Floating<T>;
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool C, class A, class B> using conditional_t = typename conditional<C, A, B>::type;
}  // namespace metal

#define EMU_VECTORS(T) \
  typedef metal::vec<T, 2> T##2; typedef metal::packed_vec<T, 2> packed_##T##2; \
  typedef metal::vec<T, 3> T##3; typedef metal::packed_vec<T, 3> packed_##T##3; \
  typedef metal::vec<T, 4> T##4; typedef metal::packed_vec<T, 4> packed_##T##4;
EMU_VECTORS(bool) EMU_VECTORS(char) EMU_VECTORS(uchar) EMU_VECTORS(short) EMU_VECTORS(ushort) EMU_VECTORS(int)
EMU_VECTORS(uint) EMU_VECTORS(long) EMU_VECTORS(ulong) EMU_VECTORS(half) EMU_VECTORS(bfloat) EMU_VECTORS(float)
#undef EMU_VECTORS

template <class To, class From> EMU_INLINE constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}
