// cache [1, 2, KV heads, capacity, words] -> floats [1, 2, KV heads, rows, DIM], its first rows.
// A thread takes eight neighbours. Grid: (a plane's threadgroups, 2 * KV heads).
const int row = thread_position_in_grid.x / (DIM / 8);
const int column = thread_position_in_grid.x % (DIM / 8) * 8;
const size_t plane = threadgroup_position_in_grid.y;
const int rows = used[0];

if (row < rows) {
  const device uint* from = cache + (plane * cache_shape[3] + row) * row_width<DIM, BITS>();
  unpack_eight<DIM, BITS, T>(from, column, floats + (plane * rows + row) * DIM + column);
}
