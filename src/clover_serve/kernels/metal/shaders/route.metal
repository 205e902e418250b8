// logits [rows, columns] -> ids, shares [rows, TOP_K + SHARED]. A simdgroup routes a row. Grid: (rows / SIMDGROUPS).
// Each threadgroup works out the whole block's coreset for itself, which is quicker than a second launch.
constexpr int HELD = (COUNT + LANES - 1) / LANES;
constexpr int PADDED = CORESET ? HELD * LANES : 1;
threadgroup float masses[SIMDGROUPS][PADDED];
threadgroup float summed[PADDED];
threadgroup uint admitted[PADDED];
const uint lane = thread_index_in_simdgroup;
const uint rows = uint(logits_shape[0]);
const uint columns = uint(logits_shape[1]);
float scores[HELD];

if (CORESET) {
  float mass[HELD];
  UNROLL for (int i = 0; i < HELD; i++) {
    mass[i] = 0.0f;
  }
  for (uint row = simdgroup_index_in_threadgroup; row < rows; row += SIMDGROUPS) {
    load_scores<COUNT>(scores, logits + row * columns, lane);
    add_mass<HELD, TOP_K>(mass, scores, lane);
  }
  UNROLL for (int i = 0; i < HELD; i++) {
    masses[simdgroup_index_in_threadgroup][i * LANES + lane] = mass[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint expert = thread_index_in_threadgroup; expert < uint(PADDED); expert += SIMDGROUPS * LANES) {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < SIMDGROUPS; i++) {
      sum += masses[i][expert];
    }
    summed[expert] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // No sort: each expert adds up the mass of those that rank before it.
  for (uint expert = thread_index_in_threadgroup; expert < uint(PADDED); expert += SIMDGROUPS * LANES) {
    const float own = summed[expert];
    float before = 0.0f;
    float total = 0.0f;
    for (uint other = 0; other < uint(COUNT); other++) {
      const float theirs = summed[other];
      before += theirs > own || (theirs == own && other < expert) ? theirs : 0.0f;
      total += theirs;
    }
    admitted[expert] = before < as_type<float>(uint(TOP_P)) * total ? 1u : 0u;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

const uint row = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
if (row >= rows) {
  return;
}
const bool alive = int(row) < live[metal::min(int(row), live_shape[0] - 1)];
const float gate = SHARED ? static_cast<float>(logits[row * columns + COUNT]) : 0.0f;
load_scores<COUNT>(scores, logits + row * columns, lane);
if (CORESET) {
  UNROLL for (int i = 0; i < HELD; i++) {
    scores[i] = admitted[i * LANES + lane] != 0u ? scores[i] : -INFINITY;
  }
}
const Pick pick = take_best<HELD, TOP_K>(scores, lane);
const float odds = metal::precise::exp(pick.score - simd_max(pick.score));
const float share = odds / simd_sum(odds);
if (lane < uint(TOP_K + SHARED)) {
  const bool routed = lane < uint(TOP_K);
  ids[row * (TOP_K + SHARED) + lane] = alive ? (routed ? int(pick.expert) : COUNT) : 0;
  shares[row * (TOP_K + SHARED) + lane] = alive ? (routed ? share : logistic(gate)) : 0.0f;
}
