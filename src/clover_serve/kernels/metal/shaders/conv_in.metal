// A simdgroup per group of features and row: its four adjustments, then the filter.
// Grid: (rows / simdgroups, GROUPS), so the rows in a threadgroup read the same four rows of the projection.
constexpr int GROUP_SIZE = FEATURES / GROUPS;
constexpr int STRIDE = 4 * LANES;
constexpr int IN_FLIGHT = FEATURES % (4 * STRIDE) == 0 ? 4 : 1;
const int lane = thread_index_in_simdgroup;
const int row = thread_position_in_grid.x / LANES;
const int group = threadgroup_position_in_grid.y;

if (row < normed_shape[0]) {
  const device T* own = normed + row * FEATURES;
  float shifts[4] = {0.0f, 0.0f, 0.0f, 0.0f};  // [side, tap]
  for (int first = lane * 4; first < FEATURES; first += IN_FLIGHT * STRIDE) {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const float4 x = load4(own + first + i * STRIDE);
      UNROLL for (int j = 0; j < 4; j++) {
        const float4 w = load4(projection + (j * GROUPS + group) * FEATURES + first + i * STRIDE);
        shifts[j] = dot_onto(shifts[j], x, w);
      }
    }
  }
  UNROLL for (int j = 0; j < 4; j++) {
    shifts[j] = rounded<T>(simd_sum(shifts[j]));
  }

  for (int f = group * GROUP_SIZE + lane; f < (group + 1) * GROUP_SIZE; f += LANES) {
    float value = (base[f] + shifts[0]) * static_cast<float>(own[f]);
    if (row > 0) {
      value += (base[FEATURES + f] + shifts[1]) * static_cast<float>(own[f - FEATURES]);
    }
    filtered[row * FEATURES + f] = static_cast<T>(value);
  }
  if (lane == 0) {
    adjust[row * 2 * GROUPS + group] = shifts[2];
    adjust[(row * 2 + 1) * GROUPS + group] = shifts[3];
  }
}
