// Joins a query's splits, and those of any shared PREFIX, with its stream's own rows, and applies the gate.
// Grid: (all streams' rows, query heads), with a thread per output column. At most 32 rows a stream, and 64 splits.
threadgroup float own_scores[LANES];
threadgroup float levels[4 * LANES];  // the stream's own splits, then the prefix's
threadgroup float weight_sums[4 * LANES];

const int column = thread_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
const int place = threadgroup_position_in_grid.x;
const int all_rows = threadgroups_per_grid.x;
const int stream = stream_of(offsets, place);
const int row = place - offsets[stream];
const int rows = offsets[stream + 1] - offsets[stream];
const int head = threadgroup_position_in_grid.y;
const int heads = threadgroups_per_grid.y;
const int kv_head = head / GROUP;
const int splits = sums_shape[1];
const int pitch = sums_shape[2];
const int busy_splits = metal::min(splits, visible_blocks(cache_lengths[stream], WINDOW).count);
const int slot = (stream * heads + head) / GROUP * splits * pitch + head % GROUP * rows + row;
const int prefix_splits = PREFIX ? prefix_sums_shape[1] : 0;
const int prefix_pitch = prefix_sums_shape[2];
const int prefix_slot = kv_head * prefix_splits * prefix_pitch + head % GROUP * all_rows + place;

const int first_row = WINDOW > 0 ? metal::max(row - WINDOW + 1, 0) : 0;
const int end_row = CAUSAL ? row + 1 : (WINDOW > 0 ? metal::min(row + WINDOW, rows) : rows);
const device T* query = queries + (head * all_rows + place) * DIM;
const int width = row_width<DIM, BITS>();
const auto keys = fresh + (kv_head * all_rows + offsets[stream]) * width;
const auto values = keys + heads / GROUP * all_rows * width;

for (int s = column; s < 4 * LANES; s += DIM) {
  const int p = s - 2 * LANES;
  levels[s] = HIDDEN_SCORE;
  weight_sums[s] = 0.0f;
  if (s < splits) {
    levels[s] = softmax_stats[(slot + s * pitch) * 2];
    weight_sums[s] = softmax_stats[(slot + s * pitch) * 2 + 1];
  } else if (p >= 0 && p < prefix_splits) {
    levels[s] = prefix_stats[(prefix_slot + p * prefix_pitch) * 2];
    weight_sums[s] = prefix_stats[(prefix_slot + p * prefix_pitch) * 2 + 1];
  }
}
for (int r = first_row + column / LANES; r < end_row; r += DIM / LANES) {
  float product = 0.0f;
  UNROLL for (int j = 0; j < DIM; j += LANES) {
    product += static_cast<float>(query[j + lane]) * row_number<DIM, BITS, T>(keys + r * width, j + lane);
  }
  product = simd_sum(product);
  if (lane == 0) {
    own_scores[r] = product * score_scale(DIM);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A row always sees itself, so `best` is a real score.
const float own = lane >= first_row && lane < end_row ? own_scores[lane] : HIDDEN_SCORE;
constexpr int LEVELS = PREFIX ? 4 : 2;  // for each lane
float highest = own;
UNROLL for (int i = 0; i < LEVELS; i++) {
  highest = metal::max(highest, levels[lane + i * LANES]);
}
const float best = simd_max(highest);
float share = metal::fast::exp2(own - best);
UNROLL for (int i = 0; i < LEVELS; i++) {
  share += weight_sums[lane + i * LANES] * metal::fast::exp2(levels[lane + i * LANES] - best);
}
const float whole = simd_sum(share);

// These loops keep four loads in flight. Past the end they read the last entry again, with a weight of 0.
float total = 0.0f;
for (int first = 0; first < busy_splits; first += 4) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int s = metal::min(first + i, busy_splits - 1);
    total += metal::fast::exp2(levels[first + i] - best) * sums[(slot + s * pitch) * DIM + column];
  }
}
for (int first = 0; first < prefix_splits; first += 4) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int p = metal::min(first + i, prefix_splits - 1);
    const float weight = metal::fast::exp2(levels[2 * LANES + first + i] - best);
    total += weight * prefix_sums[(prefix_slot + p * prefix_pitch) * DIM + column];
  }
}
for (int first = first_row; first < end_row; first += 4) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int r = metal::min(first + i, end_row - 1);
    const float weight = first + i < end_row ? metal::fast::exp2(own_scores[r] - best) : 0.0f;
    total += weight * row_number<DIM, BITS, T>(values + r * width, column);
  }
}
total /= whole;
if (GATED) {
  total *= logistic(static_cast<float>(gates[place * gates_shape[1] + (2 * head + 1) * DIM + column]));
}
joined[(place * heads + head) * DIM + column] = static_cast<T>(total);
