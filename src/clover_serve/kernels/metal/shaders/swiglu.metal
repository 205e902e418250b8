// gate_up [rows, 2 * WIDTH] -> out [rows, WIDTH]. A thread takes four columns. Grid: (columns / 4, rows).
const uint column = 4 * thread_position_in_grid.x;
const size_t start = size_t(thread_position_in_grid.y) * WIDTH;
if (column < uint(WIDTH)) {
  const float4 gate = load4(gate_up + 2 * start + column);
  store4(out + start + column, silu4(gate) * load4(gate_up + 2 * start + WIDTH + column));
}
