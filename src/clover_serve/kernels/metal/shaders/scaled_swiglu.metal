// `swiglu.metal` for sorted FP4 products, which still lack their experts' row_scales [experts, 2 * WIDTH].
const uint column = 4 * thread_position_in_grid.x;
const size_t start = size_t(thread_position_in_grid.y) * WIDTH;
if (column < uint(WIDTH)) {
  const uint first = ordered[thread_position_in_grid.y] * 2 * WIDTH + column;
  const float4 gate = load4(gate_up + 2 * start + column) * load4(row_scales + first);
  const float4 up = load4(gate_up + 2 * start + WIDTH + column) * load4(row_scales + first + WIDTH);
  store4(out + start + column, silu4(gate) * up);
}
