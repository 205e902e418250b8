// Each row's weighted sum of the sorted results [rows * SLOTS, WIDTH]. Grid: (columns / 4, rows).
const uint column = 4 * thread_position_in_grid.x;
const uint row = thread_position_in_grid.y;
if (column < uint(WIDTH)) {
  float4 sum = float4(0.0f);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    const float share = shares[row * SLOTS + slot];
    sum += share * load4(results + size_t(places[row * SLOTS + slot]) * WIDTH + column);
  }
  store4(out + row * WIDTH + column, sum);
}
