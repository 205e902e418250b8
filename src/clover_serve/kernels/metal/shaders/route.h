// A simdgroup holds a row of router scores: expert e is element e / 32 of lane e % 32.

// Elements past the last expert are -infinity.
template <int COUNT, typename Pointer>
METAL_FUNC void load_scores(thread float* scores, Pointer row, uint lane) {
  UNROLL for (int i = 0; i < (COUNT + LANES - 1) / LANES; i++) {
    const uint expert = i * LANES + lane;
    scores[i] = expert < uint(COUNT) ? static_cast<float>(row[expert]) : -INFINITY;
  }
}

struct Pick {
  float score;
  uint expert;
};

// Lane r gets the r-th best expert, with ties to the lower id, and the chosen scores become -infinity.
// A lane for which none is left gets expert 0 and -infinity.
template <int HELD, int TOP_K>
METAL_FUNC Pick take_best(thread float* scores, uint lane) {
  Pick mine = {-INFINITY, 0u};
  for (uint turn = 0; turn < uint(TOP_K); turn++) {
    Pick own = {-INFINITY, 0u};
    UNROLL for (int i = 0; i < HELD; i++) {
      if (scores[i] > own.score) {
        own.score = scores[i];
        own.expert = i * LANES + lane;
      }
    }
    const float score = simd_max(own.score);
    const uint expert = simd_min(own.score == score ? own.expert : 0xffffffffu);
    UNROLL for (int i = 0; i < HELD; i++) {
      scores[i] = i * LANES + lane == expert ? -INFINITY : scores[i];
    }
    if (lane == turn) {
      mine.score = score;
      mine.expert = expert;
    }
  }
  return mine;
}

// Adds to `mass` the probabilities of the row's TOP_K best experts, under a softmax over all of them.
template <int HELD, int TOP_K>
METAL_FUNC void add_mass(thread float* mass, thread float* scores, uint lane) {
  float top = -INFINITY;
  UNROLL for (int i = 0; i < HELD; i++) {
    top = metal::max(top, scores[i]);
  }
  top = simd_max(top);
  float odds[HELD];
  float total = 0.0f;
  UNROLL for (int i = 0; i < HELD; i++) {
    odds[i] = metal::precise::exp(scores[i] - top);
    total += odds[i];
  }
  total = simd_sum(total);
  take_best<HELD, TOP_K>(scores, lane);
  UNROLL for (int i = 0; i < HELD; i++) {
    mass[i] += scores[i] == -INFINITY ? odds[i] / total : 0.0f;
  }
}
