// Copies each row of x [rows, WIDTH] to the places of its slots. Grid: (columns / 4, rows).
const uint column = 4 * thread_position_in_grid.x;
const uint row = thread_position_in_grid.y;
if (column < uint(WIDTH)) {
  const float4 values = load4(x + row * WIDTH + column);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    store4(out + size_t(places[row * SLOTS + slot]) * WIDTH + column, values);
  }
}
