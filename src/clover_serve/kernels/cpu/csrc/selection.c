// Top-k selection and sampling: experts from router logits, and tokens from the head's. None sorts a vocabulary.
#include "pool.h"
#include "simd.h"

// ---- Top-k

// Integers in the same order as the floats, and back.
INLINE uint32_t ordered(float x) {
    uint32_t bits;
    x += 0.0f;  // -0 ties with 0
    memcpy(&bits, &x, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float from_ordered(uint32_t key) {
    float x;
    key = key >> 31 ? key ^ 1u << 31 : ~key;
    memcpy(&x, &key, sizeof x);
    return x;
}

// A score, then its index inverted: the larger rank has the larger score, or else the lower index.
typedef uint64_t Rank;
INLINE Rank rank_of(float score, int index) { return (Rank)ordered(score) << 32 | ~(uint32_t)index; }
INLINE float score_of(Rank rank) { return from_ordered(rank >> 32); }
INLINE int index_of(Rank rank) { return ~(uint32_t)rank; }

// Puts `rank` at `place` in a heap that has its lowest on top.
static void sift(Rank *heap, long size, long place, Rank rank) {
    for (long child; (child = 2 * place + 1) < size; place = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (rank <= heap[child]) break;
        heap[place] = heap[child];
    }
    heap[place] = rank;
}

// The first index from `i` on whose score is at least `floor`, or `count`. It passes over whole vectors at a time.
INLINE int next_reaching(float floor, const float *scores, int i, int count) {
    if (i < count && scores[i] >= floor) return i;
    while (i + LANES <= count && !any_lane(load_whole(scores + i, FLOAT32) >= floor)) i += LANES;
    while (i < count && !(scores[i] >= floor)) i++;
    return i;
}

#define EACH_REACHING(i, first, floor, scores, count) \
    for (int i = first; (i = next_reaching(floor, scores, i, count)) < count; i++)

// The `wanted` best of `count` scores, best first.
static void top_k_of(Rank *best, int wanted, const float *scores, int count) {
    for (int i = wanted - 1; i >= 0; i--) sift(best, wanted, i, rank_of(scores[i], i));
    float lowest = score_of(best[0]);
    EACH_REACHING(i, wanted, lowest, scores, count) {
        if (!(scores[i] > lowest)) continue;
        sift(best, wanted, 0, rank_of(scores[i], i));
        lowest = score_of(best[0]);
    }
    for (int size = wanted - 1; size > 0; size--) {
        Rank worst = best[0];
        sift(best, size, 0, best[size]);
        best[size] = worst;
    }
}

EXPORT int shortlist(
    int *columns, float *chosen, const void *logits, int type, int rows, int width, int count
) {
    vfloat *scores = aligned_alloc(sizeof(vfloat), PADDED(width) * sizeof(float));
    Rank *best = malloc(count * sizeof(Rank));
    int status = scores && best ? DONE : DECLINED;
    for (long row = 0; row < rows && status == DONE; row++) {
        load_row(scores, logits, type, row * width, width);
        top_k_of(best, count, (float *)scores, width);
        for (int i = 0; i < count; i++) *columns++ = index_of(best[i]), *chosen++ = score_of(best[i]);
    }
    free(scores), free(best);
    return status;
}

typedef struct {
    float *out;
    const void *logits;
    int type, width;
} Totals;

static void total_row(const void *job, int row, int next) {
    Totals t = *(const Totals *)job;
    long first = (long)row * t.width, whole = t.width / LANES * LANES;
    vfloat rest = splat(-INFINITY);
    for (long i = whole; i < t.width; i++) rest[i - whole] = load_one(t.logits, t.type, first + i);
    vfloat most = rest;
    for (long i = 0; i < whole; i += LANES) most = larger(most, load(t.logits, t.type, first + i, LANES));
    float peak = lane_max(most), shift = isinf(peak) ? 0 : peak;
    double total = lane_sum(vector_exp(rest - shift));
    for (long i = 0; i < whole;) {  // in runs, or a float would lose the small terms
        vfloat sum = {0};
        for (long end = MIN(i + 64 * LANES, whole); i < end; i += LANES)
            sum += vector_exp(load(t.logits, t.type, first + i, LANES) - shift);
        total += lane_sum(sum);
    }
    t.out[row] = peak + log(total);
}

EXPORT int logsumexp(float *out, const void *logits, int type, int rows, int width) {
    share_work(total_row, &(Totals){out, logits, type, width}, rows);
    return DONE;
}

// ---- Experts

// Sets `mask` to 0 for the experts of the coreset, and to -inf for the others.
static void find_coreset(
    float *mask, const void *logits, int type, int rows, int width, int count, int top_k, float top_p
) {
    vfloat row_scores[CEIL_DIV(count, LANES)];
    float *scores = (float *)row_scores, mass[count], total = 0, before = 0;
    Rank best[count];
    memset(mass, 0, sizeof mass);
    for (long row = 0; row < rows; row++) {
        load_row(row_scores, logits, type, row * width, count);
        top_k_of(best, top_k, scores, count);
        float sum = 0;
        for (int i = 0; i < count; i++) sum += scores[i] = expf(scores[i] - score_of(best[0]));
        for (int i = 0; i < top_k; i++) mass[index_of(best[i])] += scores[index_of(best[i])] / sum;
    }
    for (int i = 0; i < count; i++) total += mass[i];
    top_k_of(best, count, mass, count);
    for (int i = 0; i < count; before += score_of(best[i++]) / total)
        mask[index_of(best[i])] = before < top_p ? 0 : -INFINITY;
}

// A dead row's ids and weights are zeros.
EXPORT int route(
    int *ids, float *weights, const void *logits, int type, int rows, int width, const int *live, int count,
    int top_k, int shared, const float *top_p
) {
    vfloat scores[CEIL_DIV(count, LANES)], mask[CEIL_DIV(count, LANES)];
    Rank best[top_k];
    memset(mask, 0, sizeof mask);
    if (top_p) find_coreset((float *)mask, logits, type, rows, width, count, top_k, *top_p);
    int slots = top_k + shared, alive = live ? MIN(*live, rows) : rows;
    memset(ids, 0, sizeof(int) * rows * slots), memset(weights, 0, sizeof(float) * rows * slots);
    for (long row = 0; row < alive; row++, ids += slots, weights += slots) {
        load_row(scores, logits, type, row * width, count);
        for (int i = 0; i < CEIL_DIV(count, LANES); i++) scores[i] += mask[i];
        top_k_of(best, top_k, (float *)scores, count);
        float sum = 0;
        for (int i = 0; i < top_k; i++) {
            ids[i] = score_of(best[i]) > -INFINITY ? index_of(best[i]) : 0;
            sum += weights[i] = expf(score_of(best[i]) - score_of(best[0]));
        }
        for (int i = 0; i < top_k; i++) weights[i] /= sum;
        if (!shared) continue;
        ids[top_k] = count;
        weights[top_k] = 1 / (1 + expf(-load_one(logits, type, row * width + count)));
    }
    return DONE;
}

// ---- Tokens

// The arrays of `SamplingArrays`.
typedef struct { float temperature, top_k, top_p, min_p; } Filters;
typedef struct { float presence, frequency, repetition; } Penalties;

INLINE vfloat penalized(vfloat logits, vint counts, Penalties p) {
    vfloat lowered = logits - p.frequency * __builtin_convertvector(counts, vfloat) - p.presence;
    return choose(counts > 0, choose(lowered < 0, lowered * p.repetition, lowered / p.repetition), logits);
}

// The same for one token, which is also counted among `drafts`.
static float penalized_one(
    float logit, int token, const int *counts, const int *drafts, int drafted, Penalties p
) {
    int count = counts[token];
    for (int i = 0; i < drafted; i++) count += drafts[i] == token;
    return penalized(splat(logit), (vint){count}, p)[0];
}

#define PENALIZED_TOKENS 8192  // in one item of work

typedef struct {
    float *out;
    const void *logits;
    int type, rows, width;
    const int *counts, *fed;
    Penalties penalties;
    const int *before, *leaving;  // these and `quotes` are those of `Lookback`, or NULL
    const uint32_t *quotes;
    int earlier, words;
} Penalizing;

// An item is a run of tokens, in every row.
static void penalize_item(const void *job, int item, int next) {
    Penalizing p = *(const Penalizing *)job;
    int first = item * PENALIZED_TOKENS, count = MIN(PENALIZED_TOKENS, p.width - first);
    int uses[PENALIZED_TOKENS];  // the counts of the row in hand
    memcpy(uses, p.counts + first, count * sizeof(int));
    for (long row = 0; row < p.rows; row++) {
        if (row && p.fed && (unsigned)p.fed[row] - first < (unsigned)count) uses[p.fed[row] - first]++;
        if (row && p.leaving && (unsigned)p.leaving[row - 1] - first < (unsigned)count)
            uses[p.leaving[row - 1] - first]--;
        uint32_t context = 0;  // `quote_hash` in reference/sampling.py, up to the run's last token
        for (long at = row; p.quotes && at <= row + p.earlier; at++)
            context = (context + (at < p.earlier ? p.before[at] : p.fed[at - p.earlier])) * 0x5BD1E995;
        for (long i = 0, place = row * p.width + first; i < count; i += LANES, place += LANES) {
            vint seen = (vint)load(uses, FLOAT32, i, count - i);
            vfloat logits = load(p.logits, p.type, place, count - i);
            if (any_lane(seen > 0)) {
                for (int lane = 0; p.quotes && lane < LANES; lane++) {
                    uint32_t hashed = context + first + i + lane;
                    if (p.quotes[hashed >> 5 & (p.words - 1)] >> (hashed & 31) & 1) seen[lane] = 0;
                }
                logits = penalized(logits, seen, p.penalties);
            }
            store(p.out, FLOAT32, place, count - i, logits);
        }
    }
}

EXPORT int penalize(
    float *out, const void *logits, int type, int rows, int width, const int *counts, const int *fed,
    const Penalties *penalties, const int *bonus_ids, const float *bonuses, int bonus_count, const int *before,
    int earlier, const int *leaving, const uint32_t *quotes, int words
) {
    Penalizing job = {out, logits, type, rows, width, counts, fed, *penalties, before, leaving, quotes, earlier, words};
    share_work(penalize_item, &job, CEIL_DIV(width, PENALIZED_TOKENS));
    for (int i = 0; i < bonus_count; i++) {
        if (bonus_ids[i] < 0 || bonus_ids[i] >= width) return DECLINED;
        for (long row = 0; row < rows; row++) out[row * width + bonus_ids[i]] += bonuses[row * bonus_count + i];
    }
    return DONE;
}

// The noise of reference/sampling.py, in three steps.
INLINE uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

INLINE uint32_t noise_bits(const uint32_t seed[2], uint32_t position, uint32_t token) {
    return scramble(scramble(seed[0] + scramble(position ^ seed[1])) ^ scramble(token));
}

INLINE float gumbel(uint32_t bits) { return -logf(-logf(((bits >> 9) + 0.5f) * 0x1p-23f)); }

// The noise is below -ln(1 - u), which the count of leading ones bounds without a logarithm.
INLINE float gumbel_bound(uint32_t bits) { return 0.7f * (__builtin_clz(~bits | 1 << 8) + 1); }

// The mass of the logits above `floor`. The arrays are padded with zero mass.
static float mass_above(float floor, const vfloat *logits, const vfloat *mass, int count) {
    vfloat sum = {0};
    for (int i = 0; i < CEIL_DIV(count, LANES); i++) sum += choose(logits[i] > floor, mass[i], splat(0));
    return lane_sum(sum);
}

// The lowest logit that passes the filters. `scratch` has room for twice the padded width.
static float lowest_allowed(const float *logits, int width, Filters f, vfloat *scratch) {
    bool top_k = f.top_k >= 1 && f.top_k < width;
    int wanted = top_k ? f.top_k : 1, count = 0;
    Rank *best = (Rank *)scratch;
    top_k_of(best, wanted, logits, width);
    float highest = score_of(best[0]), lowest = top_k ? score_of(best[wanted - 1]) : -INFINITY;

    if (f.top_p < 1) {
        vfloat *kept = scratch, *mass = scratch + CEIL_DIV(width, LANES);
        EACH_REACHING(i, 0, lowest, logits, width) ((float *)kept)[count++] = logits[i];
        for (int i = count; i < PADDED(count); i++) ((float *)kept)[i] = -INFINITY;
        for (int i = 0; i < CEIL_DIV(count, LANES); i++)
            mass[i] = vector_exp((kept[i] - highest) / f.temperature);
        // A logit passes if the mass above it is within the budget. Bisect the floats for the lowest such.
        float budget = f.top_p * mass_above(-INFINITY, kept, mass, count);
        uint32_t low = ordered(lowest), high = ordered(highest);
        while (low < high) {
            uint32_t middle = low + (high - low) / 2;
            if (mass_above(from_ordered(middle), kept, mass, count) <= budget)
                high = middle;
            else
                low = middle + 1;
        }
        lowest = from_ordered(high);
    }
    return f.min_p > 0 ? MAX(lowest, highest + f.temperature * logf(MIN(f.min_p, 1))) : lowest;
}

typedef struct {
    int *tokens;
    const float *logits;
    int width;
    const int *positions;
    const Filters *filters;  // NULL for the argmax
    const uint32_t *seed;
} Draw;

// Leaves -1 if memory runs out.
static void draw_row(const void *job, int row, int next) {
    const Draw *d = job;
    const float *logits = d->logits + (long)row * d->width;
    if (!d->filters) {
        Rank best;
        top_k_of(&best, 1, logits, d->width);
        d->tokens[row] = index_of(best);
        return;
    }
    vfloat *scratch = aligned_alloc(sizeof(vfloat), 2 * PADDED(d->width) * sizeof(float));
    d->tokens[row] = scratch ? 0 : -1;
    if (!scratch) return;
    float lowest = lowest_allowed(logits, d->width, *d->filters, scratch), best = -INFINITY;
    float temperature = d->filters->temperature;
    uint32_t seed[2] = {d->seed[0], d->seed[1]}, position = d->positions[row];
    free(scratch);
    EACH_REACHING(token, 0, lowest, logits, d->width) {
        uint32_t bits = noise_bits(seed, position, token);
        if (!(logits[token] + temperature * gumbel_bound(bits) > best)) continue;
        float score = logits[token] + temperature * gumbel(bits);
        if (score > best) best = score, d->tokens[row] = token;
    }
}

EXPORT int draw(
    int *tokens, const float *logits, int rows, int width, const int *positions, const Filters *filters,
    const uint32_t *seed
) {
    share_work(draw_row, &(Draw){tokens, logits, width, positions, filters, seed}, rows);
    for (int row = 0; row < rows; row++)
        if (tokens[row] < 0) return DECLINED;
    return DONE;
}

// `tokens` is how many the codebooks and `counts` all cover.
EXPORT int select_chain(
    int *chain, float *probs, const int *anchor, const int *columns, const void *logits, int logit_type,
    int drafts, int candidates, const int *vocabulary, int vocabulary_size, const void *hidden,
    int hidden_type, int rank, const void *predecessor, const void *successor, int type, int tokens,
    const int *counts, const int *position, const Filters *filters, const Penalties *penalties,
    const uint32_t *seed
) {
    vfloat wanted[CEIL_DIV(rank, LANES)], code[CEIL_DIV(rank, LANES)];
    float scores[candidates];
    chain[0] = *anchor;
    if (*anchor < 0 || *anchor >= tokens) return DECLINED;
    for (long row = 0; row < drafts; row++, columns += candidates) {
        load_row(wanted, predecessor, type, (long)chain[row] * rank, rank);
        load_row(code, hidden, hidden_type, row * rank, rank);
        for (int i = 0; i < CEIL_DIV(rank, LANES); i++) wanted[i] *= code[i];
        for (int i = 0; i < candidates; i++) {
            int token = columns[i] >= 0 && columns[i] < vocabulary_size ? vocabulary[columns[i]] : -1;
            if (token < 0 || token >= tokens) return DECLINED;
            load_row(code, successor, type, (long)token * rank, rank);
            float score = load_one(logits, logit_type, row * candidates + i) + dot(code, wanted, rank);
            float noise = gumbel(noise_bits(seed, *position + row, token));
            score = penalized_one(score, token, counts, chain + 1, row, *penalties);
            scores[i] = score + filters->temperature * noise;
        }
        Rank best;
        top_k_of(&best, 1, scores, candidates);
        float sum = 0;
        for (int i = 0; i < candidates; i++) sum += expf(scores[i] - score_of(best));
        chain[row + 1] = vocabulary[columns[index_of(best)]], probs[row] = 1 / sum;
    }
    return DONE;
}
