// A threadgroup per row. Top-k and min-p set a floor, above which the best noisy score is the candidate.
// A candidate outside the top-p nucleus rules out itself and all below it, and the next best is tried.
// That leaves a uniform share of the mass each time, so it takes 1 + ln(1 / top-p) tries on average.
threadgroup ushort visits[SIMDS * LANES * PEAKS_PER_THREAD];
threadgroup float exchange[2 * SIMDS * 3];

const int index = threadgroup_position_in_grid.x;
const int slices = peaks_shape[1];
const int stream = stream_of(offsets, index);
const int own_row = index - offsets[stream];
const float temperature = OWN(filters)[0];
const float top_k = OWN(filters)[1];
const float top_p = OWN(filters)[2];
const float min_p = OWN(filters)[3];
const int place = ANCHORED ? OWN(positions)[0] + 1 + own_row : OWN(positions)[own_row];
const uint key = noise_key(OWN(seed)[0], OWN(seed)[1], place);

LogitRow row;
row.width = logits0_shape[1];
row.logits = OWN(logits) + own_row * row.width;
row.simd = simdgroup_index_in_threadgroup;
row.lane = thread_index_in_simdgroup;
row.visits = visits + row.simd * LANES * PEAKS_PER_THREAD;
row.exchange = exchange;
row.exchanges = 0;
float own_peak = -INFINITY;
UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
  row.peaks[i] = logit_at(peaks + index * slices, held_slice(i, row.simd, row.lane), slices);
  own_peak = metal::max(own_peak, row.peaks[i]);
}
const float peak = reduce_threads(row, make_stats(0.0f, 0.0f, own_peak)).highest;
const float least = min_p > 0.0f ? peak + temperature * metal::precise::log(min_p) : -INFINITY;

float whole_mass = 0.0f;
Scored best = scored(-INFINITY, 0);
if (uses_top_k(top_k, row.width)) {
  const float kth = kth_highest(row, top_k, own_peak, peak);
  if (top_p < 1.0f) {
    whole_mass = mass_over(row, kth, true, peak, temperature);
  }
  best = best_over(row, metal::max(kth, least), true, temperature, key);
} else {
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
    if (row.peaks[i] > -INFINITY) {
      const int at = index * slices + held_slice(i, row.simd, row.lane);
      whole_mass += masses[at] * mass_of(row.peaks[i], peak, temperature);
      best = better(best, scored(best_scores[at], best_tokens[at]));
    }
  }
  whole_mass = reduce_threads(row, make_stats(whole_mass, 0.0f, 0.0f)).sum;
  best = best_of_threads(row, best);
  if (row.logits[best.index] < least) {
    best = best_over(row, least, true, temperature, key);
  }
}

while (top_p < 1.0f && best.score > -INFINITY) {
  const float logit = row.logits[best.index];
  if (logit >= peak || mass_over(row, logit, false, peak, temperature) <= top_p * whole_mass) {
    break;
  }
  best = best_over(row, logit, false, temperature, key);
}
if (row.simd == 0 && row.lane == 0) {
  tokens[index] = best.index;
}
