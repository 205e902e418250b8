// A threadgroup per row. The best `count` logits all lie in the `count` slices with the best peaks.
constexpr int LOGITS_PER_THREAD = MAX_SHORTLIST * SLICE / (SIMDS * LANES);
threadgroup float pool_scores[SIMDS * MAX_SHORTLIST];
threadgroup int pool_indices[SIMDS * MAX_SHORTLIST];
threadgroup float best_scores[MAX_SHORTLIST];
threadgroup int best_indices[MAX_SHORTLIST];

const int width = logits_shape[1];
const int slices = peaks_shape[1];
const int count = wanted[0];
const int row = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup;
const int simd = simdgroup_index_in_threadgroup;
const int tid = simd * LANES + lane;

Scored held[PEAKS_PER_THREAD];
UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
  const int slice = held_slice(i, simd, lane);
  held[i] = scored(logit_at(peaks + row * slices, slice, slices), slice);
}
keep_best<PEAKS_PER_THREAD>(held, count, pool_scores, pool_indices, best_scores, best_indices, simd, lane);

Scored own[LOGITS_PER_THREAD];
UNROLL for (int i = 0; i < LOGITS_PER_THREAD; i++) {
  const int at = i * SIMDS * LANES + tid;
  // A spare entry gets a column of its own past the end of any row.
  const int nth = at / SLICE;
  const int slice = nth < count ? best_indices[nth] : PEAKS_PER_THREAD * SIMDS * LANES + nth;
  const int column = slice * SLICE + at % SLICE;
  own[i] = scored(logit_at(logits + row * width, column, width), column);
}
keep_best<LOGITS_PER_THREAD>(own, count, pool_scores, pool_indices, best_scores, best_indices, simd, lane);

if (tid < count) {
  columns[row * count + tid] = best_indices[tid];
  chosen[row * count + tid] = best_scores[tid];
}
