// What threads do together: barriers, simdgroup functions, matrices and atomics. Each call names its place in
// the source, so that the scheduler can tell whether all threads arrived at the same one.
#pragma once
#include "maths.h"

namespace emu_ {

template <class T> T& operand(Thread& lane) { return *static_cast<T*>(lane.operand); }

template <class T> constexpr bool shuffles = Scalar<T>;
template <class T> constexpr bool reduces = Scalar<T> && sizeof(T) <= 4 && !__is_same(T, bool);
template <class T, int N> constexpr bool shuffles<metal::vec<T, N>> = reduces<T> && !__is_same(T, bfloat);
template <class T, int N> constexpr bool reduces<metal::vec<T, N>> = shuffles<metal::vec<T, N>>;

// A butterfly, so that sums round as a tree does.
template <class T, auto join> void reduce(Thread* lanes, u32 count) {
  for (u32 step = 1; step < count; step *= 2)
    for (u32 i = 0; i + step < count; i += 2 * step)
      operand<T>(lanes[i]) = join(operand<T>(lanes[i]), operand<T>(lanes[i + step]));
  for (u32 i = 1; i < count; i++) operand<T>(lanes[i]) = operand<T>(lanes[0]);
}

template <class T, bool inclusive> void prefix_sum(Thread* lanes, u32 count) {
  T sum = T(0);
  for (u32 i = 0; i < count; i++) {
    T before = sum;
    sum = sum + operand<T>(lanes[i]);
    operand<T>(lanes[i]) = inclusive ? sum : before;
  }
}

template <class T> struct Shuffle { T value; u32 source, uniform; };

template <class T> void shuffle_lanes(Thread* lanes, u32 count) {
  T values[SIMD_WIDTH];
  for (u32 i = 0; i < count; i++) values[i] = operand<Shuffle<T>>(lanes[i]).value;
  for (u32 i = 0; i < count; i++) {
    auto& own = operand<Shuffle<T>>(lanes[i]);
    if (own.uniform != operand<Shuffle<T>>(lanes[0]).uniform)
      launch->fault = UNEVEN_ARGUMENT, launch->details[0] = lanes->site;
    if (own.source < count) own.value = values[own.source];
    else __builtin_memset(&own.value, POISON, sizeof(T));
  }
}

// `uniform` is an argument that Metal requires to be the same in every lane.
template <class T> EMU_INLINE T shuffle(T value, u32 source, u32 uniform, u32 site) {
  static_assert(shuffles<T>, "Metal cannot shuffle this type");
  Shuffle<T> own{value, source, uniform};
  wait(SIMD_OPERATION, site, shuffle_lanes<T>, &own);
  return own.value;
}

template <class T> EMU_INLINE T combined(T value, Combine combine, u32 site) {
  static_assert(reduces<T>, "Metal cannot reduce this type");
  wait(SIMD_OPERATION, site, combine, &value);
  return value;
}

static EMU_INLINE u32 lane() { return current->index % SIMD_WIDTH; }

// Lane i holds elements 2i and 2i + 1 in row order. Metal's layout is undocumented, so kernels cannot see this.
struct Product { float a[2], b[2], sum[2]; };

inline void multiply_matrices(Thread* lanes, u32) {
  float a[64], b[64], sum[64];
  for (u32 i = 0; i < SIMD_WIDTH; i++) {
    auto& own = operand<Product>(lanes[i]);
    for (u32 j = 0; j < 2; j++) a[2 * i + j] = own.a[j], b[2 * i + j] = own.b[j], sum[2 * i + j] = own.sum[j];
  }
  for (u32 row = 0; row < 8; row++)
    for (u32 k = 0; k < 8; k++)
      for (u32 column = 0; column < 8; column++) sum[8 * row + column] += a[8 * row + k] * b[8 * k + column];
  for (u32 i = 0; i < 64; i++) operand<Product>(lanes[i / 2]).sum[i % 2] = sum[i];
}

static EMU_INLINE void require_whole_simdgroup(u32 site) {
  if ((current->index | (SIMD_WIDTH - 1)) >= thread_count) fail(DIVERGENT_SIMD, site, 0, thread_count);
}

// The address of this lane's element j. All lanes must name the same tile.
template <class P> EMU_INLINE P* tile_element(P* corner, ulong stride, bool transpose, u32 j) {
  ulong row = lane() / 4, column = lane() % 4 * 2 + j;
  return corner + (transpose ? column * stride + row : row * stride + column);
}

template <class P> EMU_INLINE void agree_on_tile(P* corner, ulong stride, u32 site) {
  require_whole_simdgroup(site);
  shuffle(0, 0, u32(u64(corner) + (stride << 20)), site);
}

}  // namespace emu_

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

#define EMU_SITE uint site = EMU_HERE

EMU_INLINE void threadgroup_barrier(mem_flags flags, EMU_SITE) {
  emu_::wait(int(flags) & int(mem_flags::mem_threadgroup) ? emu_::GROUP_FENCE : emu_::GROUP_BARRIER, site);
}
EMU_INLINE void simdgroup_barrier(mem_flags, EMU_SITE) { emu_::wait(emu_::SIMD_BARRIER, site); }

#define EMU_REDUCTION(name, expression) \
  template <class T> EMU_INLINE T emu_join_##name(T a, T b) { return expression; } \
  template <class T> EMU_INLINE T simd_##name(T value, EMU_SITE) { \
    return emu_::combined(value, emu_::reduce<T, emu_join_##name<T>>, site); \
  }
EMU_REDUCTION(sum, a + b) EMU_REDUCTION(product, a * b) EMU_REDUCTION(max, max(a, b)) EMU_REDUCTION(min, min(a, b))
EMU_REDUCTION(and, a & b) EMU_REDUCTION(or, a | b) EMU_REDUCTION(xor, a ^ b)

template <class T> EMU_INLINE T simd_prefix_inclusive_sum(T value, EMU_SITE) {
  return emu_::combined(value, emu_::prefix_sum<T, true>, site);
}
template <class T> EMU_INLINE T simd_prefix_exclusive_sum(T value, EMU_SITE) {
  return emu_::combined(value, emu_::prefix_sum<T, false>, site);
}
EMU_INLINE bool simd_any(bool value, EMU_SITE) { return simd_or(uint(value), site); }
EMU_INLINE bool simd_all(bool value, EMU_SITE) { return simd_and(uint(value), site); }
EMU_INLINE bool simd_is_first() { return emu_::lane() == 0; }

struct simd_vote {
  typedef ulong vote_t;
  vote_t emu_lanes;
  explicit operator vote_t() const { return emu_lanes; }
};
EMU_INLINE simd_vote simd_ballot(bool value, EMU_SITE) { return {simd_or(uint(value) << emu_::lane(), site)}; }

#define EMU_SHUFFLE(name, source, uniform) \
  template <class T> EMU_INLINE T name(T value, ushort n, EMU_SITE) { \
    uint own = emu_::lane(); \
    return emu_::shuffle(value, source, uniform, site); \
  }
EMU_SHUFFLE(simd_shuffle, n, 0) EMU_SHUFFLE(simd_broadcast, n, n) EMU_SHUFFLE(simd_shuffle_xor, own ^ n, n)
EMU_SHUFFLE(simd_shuffle_down, own + n < 32 ? own + n : own, n) EMU_SHUFFLE(simd_shuffle_up, own >= n ? own - n : own, n)
EMU_SHUFFLE(simd_shuffle_rotate_down, (own + n) % 32, n) EMU_SHUFFLE(simd_shuffle_rotate_up, (own - n) % 32, n)
template <class T> EMU_INLINE T simd_broadcast_first(T value, EMU_SITE) { return emu_::shuffle(value, 0, 0, site); }

// ---- Matrices

template <class T, int Columns, int Rows = Columns> struct simdgroup_matrix {
  static_assert(emu_::Floating<T> && Columns == 8 && Rows == 8, "simdgroup matrices are 8 by 8, of a floating type");
  T emu_pair[2];

  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T diagonal) {
    for (uint j = 0; j < 2; j++) emu_pair[j] = (2 * emu_::lane() + j) % 9 == 0 ? diagonal : T(0);
  }
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;
template <class T> using emu_matrix = simdgroup_matrix<T, 8, 8>;

template <class T, int Columns, int Rows = Columns, class U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.emu_pair[0] = filled.emu_pair[1] = value;
  return filled;
}

template <class T, emu_::StoredAs<T> P> requires(emu_::Space<P>::id != emu_::CONSTANT)
EMU_INLINE void simdgroup_load(
    emu_matrix<T>& to, P* from, ulong stride = 8, ulong2 origin = 0, bool transpose = false, EMU_SITE) {
  from += origin.y * stride + origin.x;
  for (uint j = 0; j < 2; j++) to.emu_pair[j] = *emu_::tile_element(from, stride, transpose, j);
  emu_::agree_on_tile(from, stride, site);
}

template <class T, emu_::StoredAs<T> P>
EMU_INLINE void simdgroup_store(
    emu_matrix<T> from, P* to, ulong stride = 8, ulong2 origin = 0, bool transpose = false, EMU_SITE) {
  to += origin.y * stride + origin.x;
  emu_::agree_on_tile(to, stride, site);
  for (uint j = 0; j < 2; j++) *emu_::tile_element(to, stride, transpose, j) = from.emu_pair[j];
}

template <class D, class A, class B, class C>
EMU_INLINE void simdgroup_multiply_accumulate(emu_matrix<D>& d, emu_matrix<A> a, emu_matrix<B> b, emu_matrix<C> c, EMU_SITE) {
  emu_::Product own;
  for (uint j = 0; j < 2; j++) own.a[j] = a.emu_pair[j], own.b[j] = b.emu_pair[j], own.sum[j] = c.emu_pair[j];
  emu_::require_whole_simdgroup(site);
  emu_::wait(emu_::SIMD_OPERATION, site, emu_::multiply_matrices, &own);
  for (uint j = 0; j < 2; j++) d.emu_pair[j] = D(own.sum[j]);
}

template <class D, class A, class B>
EMU_INLINE void simdgroup_multiply(emu_matrix<D>& d, emu_matrix<A> a, emu_matrix<B> b, EMU_SITE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8>(0), site);
}

// ---- Atomics. Fibers never interrupt each other, so a plain update is atomic.

enum memory_order { memory_order_relaxed };

template <class T> struct atomic {
  static_assert(sizeof(T) == 4, "atomics hold an int, a uint or a float");
  using emu_type = T;
  T emu_value;
  void operator=(const atomic&) = delete;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

template <class A> using emu_atom = typename emu_::Plain<A>::emu_type;
template <class A> EMU_INLINE emu_atom<A>& emu_atom_at(A* object, bool writing = true) {
  constexpr uint space = emu_::Space<A>::id;
  static_assert(space == emu_::DEVICE || (space == emu_::THREADGROUP && emu_::Integer<emu_atom<A>>),
                "atomics live in device memory, or in threadgroup memory if they are integers");
  return *reinterpret_cast<emu_atom<A>*>(emu_::access(ulong(object), space, 4, 4, writing, true));
}

template <class A> emu_atom<A> atomic_load_explicit(A* object, memory_order) { return emu_atom_at(object, false); }
template <class A> void atomic_store_explicit(A* object, emu_atom<A> value, memory_order) { emu_atom_at(object) = value; }

#define EMU_UPDATE(name, expression) \
  template <class A> emu_atom<A> atomic_##name##_explicit(A* object, emu_atom<A> b, memory_order) { \
    emu_atom<A> a = emu_atom_at(object); \
    emu_atom_at(object) = expression; \
    return a; \
  }
EMU_UPDATE(exchange, b) EMU_UPDATE(fetch_add, a + b) EMU_UPDATE(fetch_sub, a - b) EMU_UPDATE(fetch_and, a & b)
EMU_UPDATE(fetch_or, a | b) EMU_UPDATE(fetch_xor, a ^ b) EMU_UPDATE(fetch_max, max(a | 0, b)) EMU_UPDATE(fetch_min, min(a | 0, b))

template <class A>
bool atomic_compare_exchange_weak_explicit(A* object, emu_atom<A>* expected, emu_atom<A> value, memory_order, memory_order) {
  if (emu_atom_at(object) == *expected) return emu_atom_at(object) = value, true;
  return *expected = emu_atom_at(object), false;
}

}  // namespace metal
