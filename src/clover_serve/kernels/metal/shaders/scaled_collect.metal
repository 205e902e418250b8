// `expert_collect.metal` for FP4 products, which still lack their experts' row_scales [experts, WIDTH].
const uint column = 4 * thread_position_in_grid.x;
const uint row = thread_position_in_grid.y;
if (column < uint(WIDTH)) {
  float4 sum = float4(0.0f);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    const uint place = places[row * SLOTS + slot];
    const float4 scale = shares[row * SLOTS + slot] * load4(row_scales + ordered[place] * WIDTH + column);
    sum += scale * load4(results + size_t(place) * WIDTH + column);
  }
  store4(out + row * WIDTH + column, sum);
}
