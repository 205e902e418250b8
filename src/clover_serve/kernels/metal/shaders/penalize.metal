// A thread takes PER_THREAD logits, a threadgroup's width apart. Grid: (a row's threadgroups, rows).
const int width = logits_shape[1];
const int row = threadgroup_position_in_grid.y;
const int spacing = threads_per_threadgroup.x;
const int first = threadgroup_position_in_grid.x * spacing * PER_THREAD + thread_index_in_threadgroup;

float own[PER_THREAD];
int uses[PER_THREAD];
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int token = metal::min(first + i * spacing, width - 1);
  own[i] = static_cast<float>(logits[row * width + token]);
  uses[i] = counts[token];
}
for (int r = 1; FED && r <= row; r++) {
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    uses[i] += fed[r] == first + i * spacing ? 1 : 0;
    uses[i] -= LOOKBACK && int(leaving[r - 1]) == first + i * spacing ? 1 : 0;
  }
}
if (LOOKBACK) {
  // `quote_hash` in reference/sampling.py, up to the run's last token.
  const int earlier = before_shape[0];
  uint context = 0u;
  for (int at = row; at <= row + earlier; at++) {
    context = (context + uint(at < earlier ? before[at] : fed[at - earlier])) * 0x5BD1E995u;
  }
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const uint hashed = context + uint(first + i * spacing);
    if (uses[i] > 0 && ((uint(quotes[(hashed >> 5) & uint(quotes_shape[0] - 1)]) >> (hashed & 31u)) & 1u) != 0u) {
      uses[i] = 0;
    }
  }
}
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  own[i] = penalized(own[i], uses[i], penalties[0], penalties[1], penalties[2]);
}

const int bonus_count = BONUSES ? bonus_ids_shape[0] : 0;
for (int b = 0; b < bonus_count; b++) {
  const float bonus = static_cast<float>(bonuses[row * bonus_count + b]);
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    own[i] += bonus_ids[b] == first + i * spacing ? bonus : 0.0f;
  }
}
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  if (first + i * spacing < width) {
    adjusted[row * width + first + i * spacing] = own[i];
  }
}
