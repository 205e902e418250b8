// What the two launches of attention agree on.
//
// The cache is read in blocks of keys, which are dealt out among splits. For each query, a split leaves a
// level, the sum of the weights 2^(score - level), and the sum of the values under those weights.

#define BLOCK_KEYS 64

// Both are finite, so that their difference is a number, and its power of two is 0.
#define LOWEST_LEVEL (-1e30f)
#define HIDDEN_SCORE (-2e30f)

struct KeyBlocks {
  int first;
  int count;
};

// The blocks that hold a key which some row can see. A window of 0 is none.
inline KeyBlocks visible_blocks(int cached, int window) {
  KeyBlocks blocks;
  blocks.first = window > 0 ? metal::max(cached - window + 1, 0) / BLOCK_KEYS : 0;
  blocks.count = (cached + BLOCK_KEYS - 1) / BLOCK_KEYS - blocks.first;
  return blocks;
}

// Scores are powers of two, not of e.
inline float score_scale(int dim) {
  return 1.44269504089f * metal::precise::rsqrt(float(dim));
}
