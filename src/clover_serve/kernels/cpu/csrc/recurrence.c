// Gated DeltaNet. An item of work is one value head.
//
// The tape's history, its kept rows and the new rows form one sequence, and all take the same path.
// So the memory comes out the same however its rows were divided between calls.
#include "pool.h"
#include "tile.h"

#define MAX_DIM 256  // as in structs.py
#define ROW_BLOCK 32

// Both mirrored in structs.py.
typedef struct {
    const float *conv, *decay_rate, *dt_bias, *norm;
    int taps, key_heads, key_dim, value_heads, value_dim;
    float eps;
} DeltaWeights;

typedef struct {
    const float *conv_right, *logit_scale, *history_bias, *history_c;
    int taps, channels, heads, history_decay;
} PreviewWeights;

typedef struct {
    void *out;
    float *new_memory;
    const uint8_t *projected, *tape;
    const float *memory;
    int type, rows, kept;
    int saved;  // `new_memory` holds this many rows of the sequence
    DeltaWeights w;
    const PreviewWeights *preview;
    long channels, tape_columns, columns;
} Delta;

// One head's inputs and output at one row.
typedef struct {
    vfloat q[MAX_DIM / LANES], k[MAX_DIM / LANES], v[MAX_DIM / LANES], out[MAX_DIM / LANES];
    float decay, beta;
} Row;

// Row 0 of the sequence is the tape's first after its history.
INLINE const uint8_t *sequence_row(const Delta *d, long row) {
    if (row < d->kept) return d->tape + (row + d->w.taps - 1) * d->tape_columns * size_of(d->type);
    return d->projected + (row - d->kept) * d->columns * size_of(d->type);
}

// The activated convolution of `count` channels. The `ahead` following rows count too.
static void convolve(vfloat *out, const Delta *d, int row, int ahead, long first, int count) {
    int type = d->type, taps = d->w.taps;
    memset(out, 0, CEIL_DIV(count, TILE) * sizeof(Pair));
    for (int tap = 0; tap < taps + ahead; tap++) {
        const uint8_t *u = sequence_row(d, row + tap + 1 - taps);
        const float *kernel = tap < taps ? d->w.conv : d->preview->conv_right;
        kernel += (tap < taps ? tap : tap - taps) * d->channels;
        for (int i = 0; i < count; i += LANES) {
            vfloat weight = load(kernel, FLOAT32, first + i, count - i);
            out[i / LANES] = mul_add(weight, load(u, type, first + i, count - i), out[i / LANES]);
        }
    }
    for (int i = 0; i < CEIL_DIV(count, LANES); i++) out[i] = silu(out[i]);
}

static void l2_normalize(vfloat *x, int count) {
    float scale = 1 / sqrtf(dot(x, x, count) + 1e-6f);
    for (int i = 0; i < CEIL_DIV(count, LANES); i++) x[i] *= scale;
}

static void prepare(Row *r, const Delta *d, int head, int row, int ahead) {
    const DeltaWeights *w = &d->w;
    long key_head = head / (w->value_heads / w->key_heads), keys = w->key_heads * w->key_dim;
    long q = key_head * w->key_dim, k = keys + q, v = 2 * keys + head * w->value_dim;
    // A head's columns are short runs far apart, which the processor does not foresee.
    const uint8_t *later = sequence_row(d, MIN(row + 4, d->kept + d->rows - 1));
    long runs[] = {q, k, v, d->tape_columns + head * w->value_dim}, size = size_of(d->type);
    for (int run = 0; run < 4; run++)
        for (long byte = 0; byte <= w->key_dim * size; byte += CACHE_LINE)
            prefetch(later, runs[run] * size + byte);
    prefetch(later, (d->channels + head) * size);
    prefetch(later, (d->channels + w->value_heads + head) * size);

    convolve(r->q, d, row, ahead, q, w->key_dim), l2_normalize(r->q, w->key_dim);
    convolve(r->k, d, row, ahead, k, w->key_dim), l2_normalize(r->k, w->key_dim);
    convolve(r->v, d, row, ahead, v, w->value_dim);
    float b = load_one(sequence_row(d, row), d->type, d->channels + head);
    float a = load_one(sequence_row(d, row), d->type, d->channels + w->value_heads + head) + w->dt_bias[head];
    r->decay = expf(-w->decay_rate[head] * (MAX(a, 0) + log1pf(expf(-fabsf(a)))));
    r->beta = 1 / (1 + expf(-b));
}

// Where the next tile is read from. Loading, storing and each advance fetch a quarter of it.
typedef struct {
    const float *source;
    long done;
} Upcoming;

INLINE void fetch_some(Upcoming *restrict next) {
    prefetch(next->source, next->done);
    next->done += sizeof(vfloat);
}

// A head's memory is held as tiles: TILE of its rows, each padded with zeros to `width` whole vectors.
// They are swept four rows at a time, which share the loads of a key and one horizontal sum.
#define EACH_OF_FOUR UNROLL for (int i = 0; i < 4; i++)

static void load_tile(vfloat *tile, const float *rows, int count, long key_dim, Upcoming *restrict next) {
    for (long row = 0, done = 0; row < TILE; row++)
        for (long j = 0; j < key_dim; j += LANES, done++) {
            if (done % 4 == 0) fetch_some(next);
            tile[done] = row < count ? load(rows, FLOAT32, row * key_dim + j, key_dim - j) : splat(0);
        }
}

static void store_tile(float *rows, int count, long key_dim, const vfloat *tile, Upcoming *restrict next) {
    if (key_dim % LANES || count < TILE) {
        for (long row = 0; row < count; row++)
            store_row(rows, FLOAT32, row * key_dim, key_dim, tile + row * CEIL_DIV(key_dim, LANES));
        return;
    }
    char *to = (char *)rows;
    long bytes = TILE * key_dim * sizeof(float), done = -(uintptr_t)to % CACHE_LINE;
    memcpy(to, tile, done);
    for (long line = 0; done + CACHE_LINE <= bytes; line++, done += CACHE_LINE) {
        if (line % (LANES / 4) == 0) fetch_some(next);
        stream_line(to + done, (const char *)tile + done);
    }
    memcpy(to + done, (const char *)tile + done, bytes - done);
}

static void recall(float4 recalled[TILE / 4], const vfloat *tile, const vfloat *key, long width) {
    for (int four = 0; four < TILE / 4; four++, tile += 4 * width) {
        vfloat sums[4] = {0};
        for (long j = 0; j < width; j++) EACH_OF_FOUR sums[i] = mul_add(tile[i * width + j], key[j], sums[i]);
        recalled[four] = four_sums(sums);
    }
}

// One sweep of the tile writes a row, reads that row's output and recalls the next row's key.
static void advance(vfloat *tile, int index, Row *rows, int count, long key_dim, Upcoming *restrict next) {
    long width = CEIL_DIV(key_dim, LANES);
    float4 recalled[TILE / 4];
    float out_scale = 1 / sqrtf(key_dim);
    recall(recalled, tile, rows[0].k, width);
    for (Row *r = rows; r < rows + count; r++) {
        const vfloat *next_k = r + 1 < rows + count ? r[1].k : r->k;
        float4 *values = (float4 *)r->v + index * TILE / 4, *out = (float4 *)r->out + index * TILE / 4;
        float decay = r->decay, beta = r->beta;
        for (long four = 0; four < TILE / 4; four++) {
            float4 change = beta * (values[four] - decay * recalled[four]);
            vfloat *memory = tile + 4 * four * width, outs[4] = {0}, recalls[4] = {0};
            for (long j = 0; j < width; j++) {
                if (r == rows) fetch_some(next);
                vfloat q = r->q[j], k = r->k[j], following = next_k[j];
                EACH_OF_FOUR {
                    vfloat written = mul_add(splat(change[i]), k, memory[i * width + j] * decay);
                    memory[i * width + j] = written;
                    outs[i] = mul_add(written, q, outs[i]);
                    recalls[i] = mul_add(written, following, recalls[i]);
                }
            }
            out[four] = four_sums(outs) * out_scale;
            recalled[four] = four_sums(recalls);
        }
    }
}

static void write_output(const Delta *d, long head, long row, vfloat *out) {
    int dim = d->w.value_dim;
    rms_norm(out, dim, d->w.norm, d->w.eps);
    for (int i = 0; i < dim; i += LANES) {
        vfloat z = load(d->projected, d->type, row * d->columns + d->tape_columns + head * dim + i, dim - i);
        store(d->out, d->type, (row * d->w.value_heads + head) * dim + i, dim - i, out[i / LANES] * silu(z));
    }
}

// Clover's softmax memory, for at most ROW_BLOCK rows.
static void preview_rows(const Delta *d, int head, const vfloat *memory, Row *rows) {
    const PreviewWeights *p = d->preview;
    int count = d->rows, key_dim = d->w.key_dim, width = CEIL_DIV(key_dim, LANES);
    for (int t = 0; t < count; t++) prepare(&rows[t], d, head, d->kept + t, MIN(p->taps, count - 1 - t));
    float slot = p->history_bias[head] + p->history_c[head] * logf(count / 32.0f), probs[ROW_BLOCK];
    for (int t = 0; t < count; t++) {
        float highest = slot;
        for (int s = 0; s < count; s++) {
            probs[s] = p->logit_scale[head] * dot(rows[t].q, rows[s].k, key_dim);
            highest = MAX(highest, probs[s]);
        }
        float history = expf(slot - highest), total = history;
        for (int s = 0; s < count; s++) total += probs[s] = expf(probs[s] - highest);
        history *= (p->history_decay ? rows[t].decay : 1) / sqrtf(key_dim);
        for (int index = 0; index < CEIL_DIV(d->w.value_dim, TILE); index++)
            recall((float4 *)&rows[t].out[2 * index], memory + index * TILE * width, rows[t].q, width);
        for (int index = 0; index < CEIL_DIV(d->w.value_dim, LANES); index++) {
            vfloat sum = history * rows[t].out[index];
            for (int s = 0; s < count; s++) sum = mul_add(splat(probs[s]), rows[s].v[index], sum);
            rows[t].out[index] = sum / total;
        }
        write_output(d, head, t, rows[t].out);
    }
}

static void run_head(const void *job, int head, int next) {
    const Delta *d = job;
    int key_dim = d->w.key_dim, value_dim = d->w.value_dim, tiles = CEIL_DIV(value_dim, TILE);
    int end = d->preview ? d->kept : d->kept + d->rows;
    long tile_size = TILE * CEIL_DIV(key_dim, LANES);
    vfloat memory[tiles * tile_size];
    Row rows[ROW_BLOCK];
    // Each tile is loaded, advanced and saved while it is in the nearest cache.
    for (int first = 0; first == 0 || first < end; first += ROW_BLOCK) {
        // If the memory is saved within this block, `before` of its rows come first.
        int count = MIN(ROW_BLOCK, end - first), before = d->saved - first;
        bool saves = d->new_memory && before <= count && (before > 0 || first == 0);
        if (!saves) before = 0;
        for (int t = 0; t < count; t++) prepare(&rows[t], d, head, first + t, 0);
        for (long index = 0; index < tiles; index++) {
            vfloat *tile = memory + index * tile_size;
            long place = (head * value_dim + index * TILE) * key_dim;
            long after = index + 1 < tiles ? place + TILE * key_dim : MAX(next, head) * value_dim * key_dim;
            int lanes = MIN(TILE, value_dim - index * TILE);
            Upcoming upcoming = {d->memory + after};
            if (first == 0) load_tile(tile, d->memory + place, lanes, key_dim, &upcoming);
            if (before) advance(tile, index, rows, before, key_dim, &upcoming);
            if (saves) store_tile(d->new_memory + place, lanes, key_dim, tile, &upcoming);
            if (before < count) advance(tile, index, rows + before, count - before, key_dim, &upcoming);
        }
        for (int t = MAX(0, d->kept - first); t < count; t++)
            write_output(d, head, first + t - d->kept, rows[t].out);
    }
    finish_streaming();
    if (d->preview) preview_rows(d, head, memory, rows);
}

// The three operations. A preview has no new state; otherwise `certain` tells a chunk from a step.
// `new_tape` arrives as zeros.
EXPORT int delta(
    void *out, float *new_memory, uint8_t *new_tape, const uint8_t *projected, int type, int rows,
    const float *memory, const uint8_t *tape, int room, const int *kept, const DeltaWeights *w,
    const PreviewWeights *preview, int certain
) {
    if (*kept < 0 || *kept > room || (preview && rows > ROW_BLOCK)) return DECLINED;
    int saved = *kept + (certain ? rows : 0);
    Delta d = {out, new_memory, projected, tape, memory, type, rows, *kept, saved, *w, preview};
    d.channels = 2 * w->key_heads * w->key_dim + w->value_heads * w->value_dim;
    d.tape_columns = d.channels + 2 * w->value_heads;
    d.columns = d.tape_columns + w->value_heads * w->value_dim;
    share_work(run_head, &d, w->value_heads);
    long bytes = d.tape_columns * size_of(type);
    for (int first = d.saved + 1 - w->taps, row = first; new_tape && row < d.kept + rows; row++)
        memcpy(new_tape + (row - first) * bytes, sequence_row(&d, row), bytes);
    return DONE;
}
