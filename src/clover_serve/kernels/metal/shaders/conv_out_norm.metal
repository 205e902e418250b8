// A threadgroup per row: filter the update, add it to the stream, and norm the sum, which stays in registers.
constexpr int PER_THREAD = (FEATURES + THREADS - 1) / THREADS;
threadgroup float partial[THREADS / LANES];
const int tid = thread_index_in_threadgroup;
const int row = threadgroup_position_in_grid.x;
const int previous = metal::max(row - 1, 0);

float own[PER_THREAD];
float squares = 0.0f;
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int f = i * THREADS + tid;
  own[i] = 0.0f;
  if (f < FEATURES) {
    const int at = row * 2 * GROUPS + f / (FEATURES / GROUPS);
    const float here = (base[2 * FEATURES + f] + adjust[at]) * static_cast<float>(update[row * FEATURES + f]);
    const float before =
        (base[3 * FEATURES + f] + adjust[at + GROUPS]) * static_cast<float>(update[previous * FEATURES + f]);
    const float filtered = rounded<T>(row > 0 ? here + before : here);
    own[i] = rounded<T>(static_cast<float>(x[row * FEATURES + f]) + filtered);
  }
  squares += own[i] * own[i];
}
squares = simd_sum(squares);
if (tid % LANES == 0) {
  partial[tid / LANES] = squares;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

squares = 0.0f;
UNROLL for (int s = 0; s < THREADS / LANES; s++) {
  squares += partial[s];
}
const float scale = metal::precise::rsqrt(squares / float(FEATURES) + as_type<float>(uint(EPS)));
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int f = i * THREADS + tid;
  if (f < FEATURES) {
    summed[row * FEATURES + f] = static_cast<T>(own[i]);
    normed[row * FEATURES + f] = static_cast<T>(own[i] * scale * weight[f]);
  }
}
