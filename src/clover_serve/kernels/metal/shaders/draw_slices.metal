// A simdgroup per slice: its peak and, with top-k off, its mass under that peak and its best noisy score.
// Grid: (slices / SIMDS, rows).
const int width = logits0_shape[1];
const int lane = thread_index_in_simdgroup;
const int slice = thread_position_in_grid.x / LANES;
const int row = threadgroup_position_in_grid.y;
const int first = slice * SLICE + lane;
const int stream = stream_of(offsets, row);
const int own_row = row - offsets[stream];
const float temperature = OWN(filters)[0];

float own[PER_LANE];
float peak = -INFINITY;
UNROLL for (int i = 0; i < PER_LANE; i++) {
  own[i] = logit_at(OWN(logits) + own_row * width, first + i * LANES, width);
  peak = metal::max(peak, own[i]);
}
peak = simd_max(peak);

float mass = 0.0f;
Scored best = scored(-INFINITY, 0);
if (!uses_top_k(OWN(filters)[1], width) && peak > -INFINITY) {
  const int place = ANCHORED ? OWN(positions)[0] + 1 + own_row : OWN(positions)[own_row];
  const uint key = noise_key(OWN(seed)[0], OWN(seed)[1], place);
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    mass += mass_of(own[i], peak, temperature);
    best = better(best, with_noise(own[i], first + i * LANES, temperature, key));
  }
  mass = simd_sum(mass);
  best = best_of_lanes(best);
}
if (lane == 0) {
  const int at = row * int(threadgroups_per_grid.x) * SIMDS + slice;
  peaks[at] = peak;
  masses[at] = mass;
  best_scores[at] = best.score;
  best_tokens[at] = best.index;
}
