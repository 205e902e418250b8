// The inputs of MLX's recurrence: a row for each that the tape has room for, then the new rows. A tape row that
// was not kept gets decay 1 and beta 0, which leave the memory as it was.
// A simdgroup takes one row of one value head. Grid: (HV, rows / SIMDGROUPS + 1); the last line writes the tape.
typedef Window<T, HK, DK, HV, DV, TAPS> Win;
const int head = int(threadgroup_position_in_grid.x);
const int lane = int(thread_index_in_simdgroup);
const int room = tape_shape[0] - (TAPS - 1);
const int folded = kept[0];
const Win window = {tape, projected, conv, conv, folded, folded + projected_shape[0]};
if (threadgroup_position_in_grid.y + 1 == threadgroups_per_grid.y) {
  constexpr int THREADS = SIMDGROUPS * LANES;
  const int worker = head * THREADS + int(thread_index_in_threadgroup);
  write_tape(window, window.steps, new_tape, TAPS - 1 + ROOM, worker, HV * THREADS);
  return;
}
const int row = int(threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup);
if (row >= room + projected_shape[0]) {
  return;
}

// A row that was not kept repeats step 0, which always exists, so that its numbers are finite.
const bool skipped = row >= folded && row < room;
const int at = skipped ? 0 : (row < room ? row : row - room + folded);
const float4 value = value_at<0>(window, at, head, lane);
if (in_head(lane, DV)) {
  store4(v + (row * HV + head) * DV + 4 * lane, value);
}
if (head % (HV / HK) == 0) {
  const float4 query = query_at<0>(window, at, head, lane);
  const float4 key = key_at<0>(window, at, head, lane);
  if (in_head(lane, DK)) {
    const int start = (row * HK + head / (HV / HK)) * DK + 4 * lane;
    store4(q + start, query);
    store4(k + start, key);
  }
}
if (lane == 0) {
  const float2 pair = gates_at(window, at, head, decay_rate[head], dt_bias[head]);
  decay[row * HV + head] = skipped ? 1.0f : pair.x;
  beta[row * HV + head] = skipped ? 0.0f : pair.y;
}
