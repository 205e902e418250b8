// Attention over one split of the cache. Grid: (groups of queries, splits, streams * KV_HEADS), 8 simdgroups each.
//
// The rows of all the query heads of a KV head are one list of queries. A threadgroup takes TILES * 8 of them.
// It reads each 8x8 piece of K and V once, into one simdgroup's registers, where the piece meets every tile.
// Threadgroups that read the same keys are neighbours in the grid, so they share the GPU's cache.
// The grid has groups for the widest stream. Those that another stream does not need only store their empty sums.
// sums [streams * KV_HEADS, splits, queries, DIM], softmax_stats [the same three, level | weight]
constexpr int QUERIES = TILES * 8;
constexpr int PIECES = DIM < 64 ? 1 : DIM / 64;  // a simdgroup's share of the output's width, in eights
constexpr int IN_FLIGHT = DIM < 64 || BITS > 0 ? 4 : 8;  // pieces of K that are loaded together
constexpr int SCORE_PITCH = QUERIES + 4;  // both pitches are padded against bank conflicts
constexpr int WEIGHT_PITCH = BLOCK_KEYS + 8;
// A level lags the best score by up to this much, so that the sums seldom need rescaling.
constexpr float SLACK = 6.0f;

threadgroup T staged[TILES * DIM * 8];  // [tile, DIM, query]
threadgroup float scores[BLOCK_KEYS * SCORE_PITCH];  // [key, query]
threadgroup T weights[QUERIES * WEIGHT_PITCH];  // [query, key]
threadgroup float shrink[TILES * 64];  // a diagonal matrix per tile: a lane cannot know which row it holds
threadgroup T stagings[BITS > 0 ? 8 * STAGING_SIZE : 1];

const int stream = int(threadgroup_position_in_grid.z) / KV_HEADS;
const int kv_head = int(threadgroup_position_in_grid.z) % KV_HEADS;
const int rows = offsets[stream + 1] - offsets[stream];
const int first_query = threadgroup_position_in_grid.x * QUERIES;
const int cached = first_query < GROUP * rows ? cache_lengths[stream] : 0;
const KeyBlocks blocks = visible_blocks(cached, WINDOW);
const int split = threadgroup_position_in_grid.y;
const int splits = threadgroups_per_grid.y;
// With fewer blocks than splits, the later splits get none, and only store their empty sums.
const int dealt = metal::max(blocks.count, splits);
const int first_key = (blocks.first + split * dealt / splits) * BLOCK_KEYS;
const int end_key = (blocks.first + metal::min((split + 1) * dealt / splits, blocks.count)) * BLOCK_KEYS;

const int tid = thread_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
const int simd = simdgroup_index_in_threadgroup;
const int width = row_width<DIM, BITS>();
const size_t head_size = size_t(capacities[stream]) * width;
const auto keys = OWN(cache) + size_t(layer[0] * 2 * KV_HEADS + kv_head) * head_size;
const auto values = keys + size_t(KV_HEADS) * head_size;
threadgroup T* staging = stagings + (BITS > 0 ? simd * STAGING_SIZE : 0);

// The last query stands in for any that are missing from the last tiles. Nothing reads their results.
const int all_rows = queries_shape[1];
const device T* listed = queries + (kv_head * GROUP * all_rows + offsets[stream]) * DIM;
for (int i = tid; i < TILES * DIM && first_key < end_key; i += 8 * LANES) {
  UNROLL for (int q = 0; q < 8; q++) {
    const int own = metal::min(first_query + i / DIM * 8 + q, GROUP * rows - 1);
    staged[i * 8 + q] = listed[(STREAMS == 1 ? own : own / rows * all_rows + own % rows) * DIM + i % DIM];
  }
}
if (tid < TILES * 64) {
  shrink[tid] = 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// In the softmax, eight neighbouring threads share a query.
const int query = tid / 8;
const int part = tid % 8;
const int oldest_key = WINDOW > 0 ? cached + (first_query + query) % rows - WINDOW + 1 : 0;
const float scale = score_scale(DIM);
float score_level = LOWEST_LEVEL;
float weight_sum = 0.0f;

const int first_column = simd * PIECES * 8;
simdgroup_matrix<float, 8, 8> zeros = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
simdgroup_matrix<float, 8, 8> totals[TILES * PIECES];
UNROLL for (int i = 0; i < TILES * PIECES; i++) {
  totals[i] = zeros;
}

for (int block = first_key; block < end_key; block += BLOCK_KEYS) {
  // Scores: a simdgroup takes eight keys. K is the left operand, so that no load is transposed.
  simdgroup_matrix<float, 8, 8> products[TILES];
  UNROLL for (int t = 0; t < TILES; t++) {
    products[t] = zeros;
  }
  for (int d = 0; d < DIM; d += IN_FLIGHT * 8) {
    simdgroup_matrix<T, 8, 8> k[IN_FLIGHT];
    load_pieces<DIM, BITS, IN_FLIGHT>(k, keys + (block + simd * 8) * width, d, staging, lane);
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      UNROLL for (int t = 0; t < TILES; t++) {
        simdgroup_matrix<T, 8, 8> q;
        simdgroup_load(q, staged + (t * DIM + d + i * 8) * 8, 8);
        simdgroup_multiply_accumulate(products[t], k[i], q, products[t]);
      }
    }
  }
  UNROLL for (int t = 0; t < TILES; t++) {
    simdgroup_store(products[t], scores + simd * 8 * SCORE_PITCH + t * 8, SCORE_PITCH);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (query < QUERIES) {
    float own[8];
    float best = HIDDEN_SCORE;
    UNROLL for (int i = 0; i < 8; i++) {
      const int key = i * 8 + part;
      const bool visible = block + key >= oldest_key && block + key < cached;
      own[i] = visible ? scores[key * SCORE_PITCH + query] * scale : HIDDEN_SCORE;
      best = metal::max(best, own[i]);
    }
    UNROLL for (int i = 0; i < 3; i++) {
      best = metal::max(best, simd_shuffle_xor(best, ushort(1 << i)));
    }
    float factor = 1.0f;
    if (best > score_level + SLACK) {
      factor = metal::fast::exp2(score_level - best);
      score_level = best;
    }
    weight_sum *= factor;
    UNROLL for (int i = 0; i < 8; i++) {
      const T weight = static_cast<T>(metal::fast::exp2(own[i] - score_level));
      weights[query * WEIGHT_PITCH + i * 8 + part] = weight;
      weight_sum += static_cast<float>(weight);
    }
    if (part == 0) {
      shrink[query * 8 + query % 8] = factor;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Values: a simdgroup takes PIECES * 8 columns.
  if (first_column < DIM) {
    if (block > first_key && simd_any(shrink[lane % QUERIES * 8 + lane % 8] != 1.0f)) {
      UNROLL for (int t = 0; t < TILES; t++) {
        simdgroup_matrix<float, 8, 8> factors;
        simdgroup_load(factors, shrink + t * 64, 8);
        UNROLL for (int p = 0; p < PIECES; p++) {
          simdgroup_matrix<float, 8, 8> before = totals[t * PIECES + p];
          simdgroup_multiply_accumulate(totals[t * PIECES + p], factors, before, zeros);
        }
      }
    }
    UNROLL for (int key = 0; key < BLOCK_KEYS; key += 8) {
      simdgroup_matrix<T, 8, 8> v[PIECES];
      load_pieces<DIM, BITS, PIECES>(v, values + (block + key) * width, first_column, staging, lane);
      UNROLL for (int t = 0; t < TILES; t++) {
        simdgroup_matrix<T, 8, 8> w;
        simdgroup_load(w, weights + t * 8 * WEIGHT_PITCH + key, WEIGHT_PITCH);
        UNROLL for (int p = 0; p < PIECES; p++) {
          simdgroup_multiply_accumulate(totals[t * PIECES + p], w, v[p], totals[t * PIECES + p]);
        }
      }
    }
  }
}

const int first_slot =
    ((stream * KV_HEADS + kv_head) * splits + split) * int(threadgroups_per_grid.x) * QUERIES + first_query;
if (first_column < DIM) {
  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int p = 0; p < PIECES; p++) {
      simdgroup_store(totals[t * PIECES + p], sums + (first_slot + t * 8) * DIM + first_column + p * 8, DIM);
    }
  }
}
if (query < QUERIES) {
  UNROLL for (int i = 0; i < 3; i++) {
    weight_sum += simd_shuffle_xor(weight_sum, ushort(1 << i));
  }
  if (part == 0) {
    softmax_stats[(first_slot + query) * 2] = score_level;
    softmax_stats[(first_slot + query) * 2 + 1] = weight_sum;
  }
}
