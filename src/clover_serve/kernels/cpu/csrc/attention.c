// Softmax attention: cutting the heads, and attending to a cache.
//
// Keys are visited in blocks that start at fixed positions, wherever the cache ends and the fresh rows begin,
// and a hidden key adds exactly 0. So a row gets the same result alone as among drafts.
#include "packed.h"
#include "pairs.h"
#include "pool.h"
#include "tile.h"

#define KEY_SPAN 512  // a few rows share out their keys between threads in spans of this many

// Mirrored in structs.py.
typedef struct {
    const float *query_norm, *key_norm, *periods;
    int dim, pairs, query_heads, kv_heads, gated;
    float eps;
} Heads;

// ---- Cutting heads

typedef struct {
    void *queries, *fresh;  // [query heads, rows, dim] and [layers, 2, KV heads, rows, dim]
    const void *projected;
    int type, rows, layers;
    const int *offsets, *positions;  // of each stream's first row
    Heads heads;  // `key_norm` has a row for each layer
} Split;

static void split_row(const void *job, int row, int next) {
    const Split *s = job;
    Heads h = s->heads;
    int stream = 0;
    while (row >= s->offsets[stream + 1]) stream++;
    float cosines[h.pairs], sines[h.pairs];
    for (int pair = 0; pair < h.pairs; pair++) {
        float angle = (s->positions[stream] + row - s->offsets[stream]) * (1 / h.periods[pair]);
        cosines[pair] = cosf(angle), sines[pair] = sinf(angle);
    }
    long query_width = h.dim * (h.gated ? 2 : 1), kv_count = 2 * s->layers * h.kv_heads;
    long column = row * (h.query_heads * query_width + kv_count * h.dim);
    vfloat head[CEIL_DIV(h.dim, LANES)];
    for (long index = 0; index < h.query_heads + kv_count; index++) {
        long kv = index - h.query_heads;
        load_row(head, s->projected, s->type, column, h.dim);
        column += kv < 0 ? query_width : h.dim;
        if (kv < 0 || kv / h.kv_heads % 2 == 0) {
            rms_norm(head, h.dim, kv < 0 ? h.query_norm : h.key_norm + kv / (2 * h.kv_heads) * h.dim, h.eps);
            float *low = (float *)head, *high = low + h.pairs;
            for (int pair = 0; pair < h.pairs; pair++) {
                float a = low[pair], b = high[pair];
                low[pair] = a * cosines[pair] - b * sines[pair];
                high[pair] = a * sines[pair] + b * cosines[pair];
            }
        }
        long place = ((kv < 0 ? index : kv) * s->rows + row) * h.dim;
        store_row(kv < 0 ? s->queries : s->fresh, s->type, place, h.dim, head);
    }
}

EXPORT int split_heads(
    void *queries, void *fresh, const void *projected, int type, int rows, int layers, const int *offsets,
    const int *positions, const Heads *heads
) {
    share_work(split_row, &(Split){queries, fresh, projected, type, rows, layers, offsets, positions, *heads}, rows);
    return DONE;
}

// ---- Attending

typedef struct {
    void *out;
    const void *queries, *gates;
    const uint8_t *cache, *fresh;  // [2, KV heads, capacity or all_rows, row_bytes]
    int type, heads, rows, dim, kv_heads, capacity, gate_width;
    int bits;    // of packed keys and values, else 0
    int cached;  // keys before this position are in the cache, and the others are fresh
    int start;   // the position of row 0
    int keys;    // the position after the last key
    int all_rows;  // of `queries` and `fresh`, which may hold other streams' too
    int causal, window;
    int span, batches;
    int own_spans, spans;  // of these keys, and of all that the rows see
    float *partials;  // [rows, heads, spans, PARTIAL], if there are several spans
} Attention;

// A softmax in progress: its highest score, its total weight, then the weighted sum of values.
#define PARTIAL(a) ((a)->dim + 2L)

// Writes one head of one row from its spans' partial results.
static void join_head(const Attention *a, long row, long head, const float *partials) {
    float highest = -INFINITY, total = 0, probs[a->spans];
    for (int span = 0; span < a->spans; span++) highest = MAX(highest, partials[span * PARTIAL(a)]);
    for (int span = 0; span < a->spans; span++) {
        probs[span] = expf(partials[span * PARTIAL(a)] - highest);
        total += probs[span] * partials[span * PARTIAL(a) + 1];
    }
    for (int i = 0, left = a->dim; left > 0; i += LANES, left -= LANES) {
        vfloat sum = {0};
        for (int span = 0; span < a->spans; span++)
            sum += probs[span] * load(partials, FLOAT32, span * PARTIAL(a) + 2 + i, left);
        sum /= total;
        long gate = row * a->gate_width + (2 * head + 1) * a->dim + i;
        if (a->gates) sum *= sigmoid(load(a->gates, a->type, gate, left));
        store(a->out, a->type, (row * a->heads + head) * a->dim + i, left, sum);
    }
}

static void join_item(const void *job, int item, int next) {
    const Attention *a = job;
    join_head(a, item / a->heads, item % a->heads, a->partials + item * PARTIAL(a) * a->spans);
}

INLINE long row_bytes(const Attention *a) {
    return a->bits ? 4 * packed_words(a->dim, a->bits) : a->dim * size_of(a->type);
}

// Packed rows become floats on their way to `staging`. Returns the place after them.
static uint8_t *stage(const Attention *a, uint8_t *staging, const uint8_t *rows, long count) {
    if (!a->bits) return (uint8_t *)memcpy(staging, rows, count * row_bytes(a)) + count * row_bytes(a);
    unpack_rows((float *)staging, (const uint32_t *)rows, count, a->dim, a->bits);
    return staging + count * a->dim * sizeof(float);
}

// Where a key or value lies, or else where the cached ones end. `plane` is a KV head, plus `kv_heads` for its values.
INLINE const uint8_t *in_cache(const Attention *a, long plane, int position) {
    return a->cache + (plane * a->capacity + MIN(position, a->cached)) * row_bytes(a);
}

// `count` keys or values from position `first` on.
static const uint8_t *gather(const Attention *a, long plane, int first, int count, uint8_t *staging) {
    long bytes = row_bytes(a), old = MAX(0, MIN(count, a->cached - first));
    const uint8_t *cache = in_cache(a, plane, first);
    if (old == count && !a->bits) return cache;
    uint8_t *rest = stage(a, staging, cache, old);
    if (old < count) stage(a, rest, a->fresh + (plane * a->all_rows + first + old - a->cached) * bytes, count - old);
    return staging;
}

// The positions that a row sees.
INLINE int first_seen(const Attention *a, int row) { return MAX(0, a->start + row + 1 - a->window); }
INLINE int end_seen(const Attention *a, int row) {
    return MIN(a->keys, a->start + row + (a->causal ? 1 : (long)a->window));
}

// Turns one query's scores into weights, of which keys `from` to `to` are visible, and updates its highest
// score and total. The weights take the scores' place, in `type`. Returns the factor by which its earlier sums shrink.
INLINE float softmax_block(Scores weights, int type, int from, int to, float scale, float *highest, float *total) {
    Scores scores;
    vint lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    vfloat most = splat(*highest), sum = {0};
    UNROLL for (int part = 0; part < KEY_BLOCK / LANES; part++, lane += LANES) {
        scores[part] = choose((lane >= from) & (lane < to), weights[part] * scale, splat(-INFINITY));
        most = larger(most, scores[part]);
    }
    float peak = lane_max(most), shrink = peak == *highest ? 1 : expf(*highest - peak);
    UNROLL for (int part = 0; part < KEY_BLOCK / LANES; part++) {
        vfloat weight = vector_exp(scores[part] - (peak == -INFINITY ? 0 : peak));
        store(weights, type, part * LANES, LANES, weight);
        sum += round_to(weight, type);
    }
    *highest = peak, *total = *total * shrink + lane_sum(sum);
    return shrink;
}

// As `score_pairs`, for float queries. The matrix of keys may run on past `keys`, and that part is prefetched.
static void score_floats(const Matrix *matrix, int keys, const void *const *queries, int count, Scores *scores) {
    Pair sums[count];
    for (int key = 0; key < keys; key += TILE) {
        Tile after = adjacent_panels(MIN(key + TILE, matrix->out), matrix->out);
        multiply_tile(matrix, adjacent_panels(key, keys), after, queries, count, false, sums);
        for (int i = 0; i < count; i++) memcpy(&scores[i][key / LANES], sums[i], sizeof(Pair));
    }
}

// TILE columns of the values from `first` on, of which `left` exist.
INLINE void load_values(Pair *columns, KeyBlock values, int type, int first, int left) {
    for (long key = 0, place = first; key < values.count; key++, place += values.dim) {
        prefetch(values.rows, (place + KEY_BLOCK * values.dim) * size_of(type));
        columns[key][0] = load(values.rows, type, place, left);
        columns[key][1] = left > LANES ? load(values.rows, type, place + LANES, left - LANES) : splat(0);
    }
}

// As `add_value_pairs`, for float weights.
static void add_value_floats(KeyBlock values, int type, const void *const *weights, int count, Pair *sums) {
    Pair columns[KEY_BLOCK];
    for (int tile = 0, dim = values.dim; tile < CEIL_DIV(dim, TILE); tile++) {
        if (type == BFLOAT16 && dim % TILE == 0)
            load_values(columns, values, BFLOAT16, tile * TILE, TILE);
        else
            load_values(columns, values, type, tile * TILE, dim - tile * TILE);
        accumulate_floats(columns, values.count, weights, 0, count, sums + tile * count);
    }
}

// An item is one span of one KV head, for a batch of the queries that read it. Query n of that KV head is row
// n / repeats, so a batch holds neighbouring rows.
static void attend_item(const void *job, int item, int next) {
    const Attention *a = job;
    int span = item % a->own_spans, kv = item / a->own_spans % a->kv_heads, dim = a->dim;
    int type = a->bits ? FLOAT32 : a->type;  // of the keys and values that `gather` gives
    int batch = a->batches - 1 - item / a->own_spans / a->kv_heads;  // the longest work goes first
    int repeats = a->heads / a->kv_heads, start = batch * MAX_INPUTS, tiles = CEIL_DIV(dim, TILE);
    int count = MIN(MAX_INPUTS, a->rows * repeats - start);
    bool paired = in_pairs(type, dim);

    vfloat queries[count][(paired ? tiles : 2 * tiles) + 1];
    Scores weights[count];
    Pair sums[tiles][count];
    float highest[count], total[count], scale = 1 / sqrtf(dim);
    const void *query_rows[count], *weight_rows[count];
    _Alignas(CACHE_LINE) uint8_t staging[KEY_BLOCK * dim * size_of(type)];
    memset(sums, 0, sizeof sums), memset(weights, 0, sizeof weights);
    for (int i = 0; i < count; i++) {
        long head = kv * repeats + (start + i) % repeats;
        long query = (head * a->all_rows + (start + i) / repeats) * dim;
        if (paired)
            memcpy(queries[i], (const uint16_t *)a->queries + query, dim * sizeof(uint16_t));
        else
            load_row(queries[i], a->queries, a->type, query, dim);
        query_rows[i] = queries[i], weight_rows[i] = weights[i], highest[i] = -INFINITY, total[i] = 0;
    }

    int first = MAX(span * a->span, first_seen(a, start / repeats) / KEY_BLOCK * KEY_BLOCK);
    int end = MIN((span + 1L) * a->span, end_seen(a, (start + count - 1) / repeats));
    for (; first < end; first += KEY_BLOCK) {
        int keys = MIN(KEY_BLOCK, end - first);
        const uint8_t *rows = gather(a, kv, first, keys, staging);
        if (paired) {
            KeyBlock block = {rows, in_cache(a, a->kv_heads + kv, first), keys, dim};
            score_pairs(block, query_rows, count, weights);
        } else {
            int known = a->bits ? keys : MAX(keys, MIN(end, a->cached) - first);
            score_floats(&(Matrix){rows, .experts = 1, known, dim, .type = type}, keys, query_rows, count, weights);
        }
        for (int i = 0; i < count; i++) {
            int row = (start + i) / repeats, from = first_seen(a, row) - first, to = end_seen(a, row) - first;
            float shrink =
                softmax_block(weights[i], paired ? BFLOAT16 : FLOAT32, from, to, scale, &highest[i], &total[i]);
            for (int tile = 0; tile < tiles && shrink != 1; tile++)
                sums[tile][i][0] *= shrink, sums[tile][i][1] *= shrink;
        }
        rows = gather(a, a->kv_heads + kv, first, keys, staging);
        KeyBlock values = {rows, in_cache(a, kv, first + KEY_BLOCK), keys, dim};
        if (paired)
            add_value_pairs(values, weight_rows, count, sums[0]);
        else
            add_value_floats(values, type, weight_rows, count, sums[0]);
    }

    float own[PARTIAL(a)];
    for (int i = 0; i < count; i++) {
        long row = (start + i) / repeats, head = kv * repeats + (start + i) % repeats;
        long slot = (row * a->heads + head) * a->spans + span;
        float *partial = a->partials ? a->partials + slot * PARTIAL(a) : own;
        partial[0] = highest[i], partial[1] = total[i];
        for (int tile = 0; tile < tiles; tile++)
            store_row(partial + 2, FLOAT32, tile * TILE, MIN(TILE, dim - tile * TILE), sums[tile][i]);
        if (!a->partials) join_head(a, row, head, own);
    }
}

static void attend_spans(Attention a) {
    a.batches = CEIL_DIV(a.rows * (a.heads / a.kv_heads), MAX_INPUTS);
    share_work(attend_item, &a, a.batches * a.kv_heads * a.own_spans);
}

// Without `fresh`, the cache holds the rows already, from `start` on. They are then many, so their keys are
// not cut into spans.
EXPORT int attend(
    void *out, const void *queries, const uint8_t *fresh, const uint8_t *cache, const void *gates,
    int gate_width, int type, int bits, int heads, int rows, int dim, int kv_heads, int capacity, int layer,
    int start, int causal, int window
) {
    Attention a = {out, queries, gates, cache, fresh, type, heads, rows, dim, kv_heads, capacity, gate_width};
    a.bits = bits, a.all_rows = rows, a.keys = start + rows;
    a.cache += row_bytes(&a) * layer * 2 * kv_heads * capacity;
    a.cached = fresh ? start : start + rows, a.start = start, a.causal = causal, a.window = window;
    a.span = fresh ? KEY_SPAN : start + rows, a.spans = a.own_spans = CEIL_DIV(start + rows, a.span);
    if (a.spans > 1) {
        a.partials = malloc(sizeof(float) * rows * heads * a.spans * PARTIAL(&a));
        if (!a.partials) return DECLINED;
    }
    attend_spans(a);
    if (a.partials) share_work(join_item, &a, rows * heads);
    free(a.partials);
    return DONE;
}

// All the rows meet the prefix together, and then each stream's meet its tail. If the prefix is a whole number of
// spans, the result is exactly that of `attend` on one cache.
EXPORT int attend_shared(
    void *out, const void *queries, const uint8_t *fresh, const uint8_t *prefix, const void *gates,
    const uint8_t *const *tails, const int *capacities, const int *lengths, const int *offsets, int streams,
    int gate_width, int type, int bits, int heads, int dim, int kv_heads, int capacity, int length, int causal
) {
    int rows = offsets[streams], longest = 0;
    for (int i = 0; i < streams; i++) longest = MAX(longest, lengths[i] + offsets[i + 1] - offsets[i]);
    Attention a = {out, queries, gates, prefix, fresh, type, heads, rows, dim, kv_heads, capacity, gate_width};
    a.bits = bits, a.all_rows = rows, a.cached = a.start = a.keys = length, a.causal = causal, a.window = 1 << 30;
    a.span = KEY_SPAN, a.own_spans = CEIL_DIV(length, KEY_SPAN), a.spans = a.own_spans + CEIL_DIV(longest, KEY_SPAN);
    a.partials = malloc(sizeof(float) * rows * heads * a.spans * PARTIAL(&a));
    if (!a.partials) return DECLINED;
    attend_spans(a);
    for (int i = 0; i < streams; i++) {
        Attention tail = a;
        long first = offsets[i];
        tail.queries = (const uint8_t *)queries + first * dim * size_of(type);
        tail.fresh += first * row_bytes(&a);
        tail.partials += (first * heads * a.spans + a.own_spans) * PARTIAL(&a);
        tail.cache = tails[i], tail.capacity = capacities[i], tail.rows = offsets[i + 1] - first;
        tail.cached = tail.start = lengths[i], tail.keys = lengths[i] + tail.rows;
        tail.own_spans = a.spans - a.own_spans;
        attend_spans(tail);
    }
    share_work(join_item, &a, rows * heads);
    free(a.partials);
    return DONE;
}
