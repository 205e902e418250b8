// A simdgroup per head of a row. Grid: (heads / simdgroups, rows).
// projected [rows, q | k | v] -> queries [HEADS, rows, DIM], fresh [2, KV_HEADS, rows, DIM]
constexpr int QUERY_WIDTH = GATED ? 2 * DIM : DIM;
const float eps = as_type<float>(uint(EPS));
const int lane = thread_index_in_simdgroup;
const int head = thread_position_in_grid.x / LANES;
const int row = threadgroup_position_in_grid.y;
const int rows = threadgroups_per_grid.y;
const int stream = stream_of(offsets, row);
const int place = start[stream] + row - offsets[stream];
const device T* from = projected + row * (HEADS * QUERY_WIDTH + 2 * KV_HEADS * DIM);

if (head < HEADS) {
  device T* to = queries + (head * rows + row) * DIM;
  norm_and_rotate<DIM, PAIRS>(from + head * QUERY_WIDTH, to, query_norm, periods, place, eps, lane);
} else if (head < HEADS + 2 * KV_HEADS) {
  const int kv_head = head - HEADS;
  from += HEADS * QUERY_WIDTH + kv_head * DIM;
  device T* to = fresh + (kv_head * rows + row) * DIM;
  if (kv_head < KV_HEADS) {
    norm_and_rotate<DIM, PAIRS>(from, to, key_norm, periods, place, eps, lane);
  } else {
    copy_head<DIM>(from, to, lane);
  }
}
