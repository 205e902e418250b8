// A simdgroup per head of a row. Grid: (heads / simdgroups, rows).
// projected [rows, LAYERS, 2, KV_HEADS, DIM] -> fresh [LAYERS, 2, KV_HEADS, rows, DIM]
constexpr int HEADS = LAYERS * 2 * KV_HEADS;
const float eps = as_type<float>(uint(EPS));
const int lane = thread_index_in_simdgroup;
const int head = thread_position_in_grid.x / LANES;
const int row = threadgroup_position_in_grid.y;
const int rows = threadgroups_per_grid.y;

if (head < HEADS) {
  const device T* from = projected + (row * HEADS + head) * DIM;
  device T* to = fresh + (head * rows + row) * DIM;
  if (head % (2 * KV_HEADS) < KV_HEADS) {
    const device float* weight = key_norms + head / (2 * KV_HEADS) * DIM;
    norm_and_rotate<DIM, PAIRS>(from, to, weight, periods, start[0] + row, eps, lane);
  } else {
    copy_head<DIM>(from, to, lane);
  }
}
