// One threadgroup. A simdgroup per draft scores every pair of a previous candidate and a candidate, so that
// all the codebook rows are fetched at once. The walk then reads nothing but threadgroup memory.
constexpr int SLOTS = 16;  // a shorter list repeats its last candidate
threadgroup int tokens[MAX_DRAFTS * SLOTS];
threadgroup int uses[MAX_DRAFTS * SLOTS];
threadgroup float noise[MAX_DRAFTS * SLOTS];
threadgroup float edges[MAX_DRAFTS * SLOTS * SLOTS];  // [draft, previous, candidate], logit included

const int drafts = columns_shape[0];
const int candidates = columns_shape[1];
const int tid = thread_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
const int simd = simdgroup_index_in_threadgroup;

for (int i = tid; i < drafts * SLOTS; i += SIMDS * LANES) {
  const int token = vocabulary[columns[i / SLOTS * candidates + metal::min(i % SLOTS, candidates - 1)]];
  tokens[i] = token;
  uses[i] = counts[token];
  noise[i] = filters[0] * gumbel(noise_key(seed[0], seed[1], start[0] + i / SLOTS), token);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A lane takes four previous candidates and four candidates, over one side of the rank.
const int first_previous = lane % 16 / 4 * 4;
const int first_candidate = lane % 4 * 4;
const int first_term = lane / 16 * (RANK / 2);
for (int draft = simd; draft < drafts; draft += SIMDS) {
  int from[4];
  int to[4];
  float sums[16];
  UNROLL for (int i = 0; i < 4; i++) {
    from[i] = (draft > 0 ? tokens[(draft - 1) * SLOTS + first_previous + i] : int(anchor[0])) * RANK;
    to[i] = tokens[draft * SLOTS + first_candidate + i] * RANK;
  }
  UNROLL for (int i = 0; i < 16; i++) {
    sums[i] = 0.0f;
  }
  for (int j = first_term; j < first_term + RANK / 2; j += 4) {
    const float4 context = load4(hidden + draft * RANK + j);
    float4 offered[4];
    UNROLL for (int c = 0; c < 4; c++) {
      offered[c] = load4(successor + to[c] + j);
    }
    UNROLL for (int p = 0; p < 4; p++) {
      const float4 wanted = load4(predecessor + from[p] + j) * context;
      UNROLL for (int c = 0; c < 4; c++) {
        sums[p * 4 + c] = dot_onto(sums[p * 4 + c], wanted, offered[c]);
      }
    }
  }
  UNROLL for (int i = 0; i < 16; i++) {
    const float edge = sums[i] + simd_shuffle_xor(sums[i], ushort(16));
    const int candidate = first_candidate + i % 4;
    const float logit = static_cast<float>(logits[draft * candidates + metal::min(candidate, candidates - 1)]);
    if (lane < 16) {
      edges[(draft * SLOTS + first_previous + i / 4) * SLOTS + candidate] = logit + edge;
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// The walk: a lane per candidate. Lane d also remembers draft d, for the penalties of later ones.
if (simd == 0) {
  int choice = 0;
  int remembered = 0;
  for (int draft = 0; draft < drafts; draft++) {
    const int at = draft * SLOTS + lane % SLOTS;
    int count = uses[at];
    for (int earlier = 0; earlier < draft; earlier++) {
      count += simd_shuffle(remembered, ushort(earlier)) == tokens[at] ? 1 : 0;
    }
    const float edge = edges[(draft * SLOTS + choice) * SLOTS + lane % SLOTS];
    const float noisy = penalized(edge, count, penalties[0], penalties[1], penalties[2]) + noise[at];
    const float score = lane < candidates && noisy > -INFINITY ? noisy : -INFINITY;
    const Scored best = best_of_lanes(scored(score, lane));
    const float whole = simd_sum(metal::precise::exp(score - best.score));
    choice = best.index;
    if (lane == draft) {
      remembered = tokens[draft * SLOTS + choice];
      chain[draft + 1] = remembered;
      shares[draft] = 1.0f / whole;
    }
  }
  if (lane == 0) {
    chain[0] = anchor[0];
  }
}
