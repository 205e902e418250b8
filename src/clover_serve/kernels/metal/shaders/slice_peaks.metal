// The highest logit of each slice, by a simdgroup. Grid: (slices / SIMDS, rows).
const int width = logits_shape[1];
const int lane = thread_index_in_simdgroup;
const int slice = thread_position_in_grid.x / LANES;
const int row = threadgroup_position_in_grid.y;

float peak = -INFINITY;
UNROLL for (int i = 0; i < PER_LANE; i++) {
  peak = metal::max(peak, logit_at(logits + row * width, slice * SLICE + i * LANES + lane, width));
}
peak = simd_max(peak);
if (lane == 0) {
  peaks[row * int(threadgroups_per_grid.x) * SIMDS + slice] = peak;
}
