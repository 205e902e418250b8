// Everything that a kernel can name: Metal's library, what MLX puts before a custom kernel, and its position.
#pragma once
#include "cooperation.h"

using namespace metal;

// ---- The useful part of MLX's utils.h. rules.py refuses a kernel that defines any other name from there.

typedef half float16_t;
typedef bfloat bfloat16_t;

#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")

template <class T> struct Limits {
  static constexpr T finite_max = numeric_limits<T>::max(), finite_min = numeric_limits<T>::lowest();
  static constexpr T max = emu_::Floating<T> ? T(INFINITY) : finite_max;
  static constexpr T min = emu_::Floating<T> ? T(-INFINITY) : finite_min;
};

template <class T, class U> T ceildiv(T total, U part) { return (total + part - 1) / part; }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline bfloat log1p(bfloat x) { return bfloat(log1p(float(x))); }

// ---- A function for each attribute that MLX can declare.

namespace emu_::attribute {

inline uint3 dispatch_threads_per_threadgroup() { return uint3(launch->group[0], launch->group[1], launch->group[2]); }
inline uint3 threads_per_threadgroup() { return uint3(group_size[0], group_size[1], group_size[2]); }
inline uint3 threads_per_grid() { return uint3(launch->grid[0], launch->grid[1], launch->grid[2]); }
inline uint3 threadgroups_per_grid() { return uint3(groups_along(0), groups_along(1), groups_along(2)); }
inline uint3 threadgroup_position_in_grid() { return uint3(group_position[0], group_position[1], group_position[2]); }
inline uint threads_per_simdgroup() { return SIMD_WIDTH; }
inline uint thread_execution_width() { return SIMD_WIDTH; }
inline uint simdgroups_per_threadgroup() { return ceildiv(thread_count, SIMD_WIDTH); }
inline uint thread_index_in_threadgroup() { return current->index; }
inline uint thread_index_in_simdgroup() { return lane(); }
inline uint simdgroup_index_in_threadgroup() { return current->index / SIMD_WIDTH; }

inline uint3 thread_position_in_threadgroup() {
  uint index = current->index, row = index / group_size[0];
  return uint3(index % group_size[0], row % group_size[1], row / group_size[1]);
}

inline uint3 thread_position_in_grid() {
  return threadgroup_position_in_grid() * dispatch_threads_per_threadgroup() + thread_position_in_threadgroup();
}

}  // namespace emu_::attribute
