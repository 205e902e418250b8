#define MAX_SHORTLIST 20

// Leaves the best `count` entries of the threadgroup in order. Each thread brings N, all indices distinct.
template <int N>
inline void keep_best(
    const thread Scored* own,
    int count,
    threadgroup float* pool_scores,
    threadgroup int* pool_indices,
    threadgroup float* best_scores,
    threadgroup int* best_indices,
    int simd,
    int lane) {
  // Each simdgroup finds its own best in turn, which needs no barrier.
  Scored last = scored(INFINITY, -1);
  for (int turn = 0; turn < count; turn++) {
    Scored next = scored(-INFINITY, NO_INDEX);
    UNROLL for (int i = 0; i < N; i++) {
      if (beats(last, own[i])) {
        next = better(next, own[i]);
      }
    }
    last = best_of_lanes(next);
    if (lane == 0) {
      pool_scores[simd * count + turn] = last.score;
      pool_indices[simd * count + turn] = last.index;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // An entry's place is the number of entries that beat it.
  const int tid = simd * LANES + lane;
  if (tid < SIMDS * count) {
    const Scored entry = scored(pool_scores[tid], pool_indices[tid]);
    int place = 0;
    for (int first = 0; first < SIMDS * count; first += SIMDS) {
      UNROLL for (int i = 0; i < SIMDS; i++) {
        place += beats(scored(pool_scores[first + i], pool_indices[first + i]), entry) ? 1 : 0;
      }
    }
    if (place < count) {
      best_scores[place] = entry.score;
      best_indices[place] = entry.index;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
