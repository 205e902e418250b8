// The linear operations and `experts`: which tiles meet which inputs, and where the sums go.
#include "ahead.h"
#include "pool.h"
#include "tile.h"

// Roughly the weights in one item of work: enough that claiming it costs nothing.
#define ITEM_WEIGHTS 65536

// Up to MAX_INPUTS rows of the input that go through the same expert.
typedef struct {
    int expert, first, count;  // `first` and `count` are rows of the output
} Batch;

typedef struct {
    const Matrix *matrix;
    Inputs inputs;
    const int *sources;  // the input row behind each output row; NULL if they are the same
    const Batch *batches;
    int batch_count;
    bool gated;
    void *out;
    int type;
    int tiles, item_tiles, batch_items;
} Product;

// A gated tile pairs a panel of the gate with the matching panel of up.
static Tile tile_of(const Product *p, int batch, int index) {
    long out = p->matrix->out, base = p->batches[batch].expert * out;
    if (!p->gated) return adjacent_panels(base + index * TILE, base + out);
    int rows = MIN(out / 2 - index * LANES, LANES);
    return (Tile){{base + index * LANES, base + out / 2 + index * LANES}, {rows, rows}};
}

static Tile first_tile_of(const Product *p, int item) {
    if (item == NO_ITEM) return (Tile){0};
    return tile_of(p, item / p->batch_items, item % p->batch_items * p->item_tiles);
}

static void gather_inputs(const void **inputs, const Product *p, Batch batch) {
    for (int i = 0, row = batch.first; i < batch.count; i++, row++)
        inputs[i] = p->inputs.data + (p->sources ? p->sources[row] : row) * p->inputs.stride;
}

// An item is a few neighbouring tiles for one batch.
static void project_item(const void *job, int item, int next) {
    const Product *p = job;
    int batch = item / p->batch_items, start = item % p->batch_items * p->item_tiles, type = p->type;
    int end = MIN(start + p->item_tiles, p->tiles), count = p->batches[batch].count;
    long width = p->gated ? p->matrix->out / 2 : p->matrix->out;
    const void *inputs[MAX_INPUTS];
    Pair sums[MAX_INPUTS];
    gather_inputs(inputs, p, p->batches[batch]);
    for (int index = start; index < end; index++) {
        Tile tile = tile_of(p, batch, index);
        Tile after = index + 1 < end ? tile_of(p, batch, index + 1) : first_tile_of(p, next);
        multiply_tile(p->matrix, tile, after, inputs, count, p->inputs.rounded, sums);
        for (int i = 0; i < count; i++) {
            long row = (p->batches[batch].first + i) * width;
            if (p->gated)
                store(p->out, type, row + index * LANES, tile.rows[0], silu(sums[i][0]) * sums[i][1]);
            else
                store_row(p->out, type, row + index * TILE, tile.rows[0] + tile.rows[1], sums[i]);
        }
    }
}

// It frees the inputs.
static int project(Product p, Inputs inputs) {
    p.inputs = inputs;
    if (!p.inputs.data) return DECLINED;
    p.tiles = CEIL_DIV(p.matrix->out, TILE);
    p.item_tiles = CEIL_DIV(ITEM_WEIGHTS, TILE * p.matrix->in);
    p.batch_items = CEIL_DIV(p.tiles, p.item_tiles);
    share_work(project_item, &p, p.batch_count * p.batch_items);
    free(p.inputs.data);
    return DONE;
}

// Cuts an expert's rows into batches of nearly equal size. Returns how many.
static int cut_batches(Batch *batches, int expert, int first, int rows) {
    int count = CEIL_DIV(rows, MAX_INPUTS);
    for (long batch = 0; batch < count; batch++) {
        int start = rows * batch / count, end = rows * (batch + 1) / count;
        batches[batch] = (Batch){expert, first + start, end - start};
    }
    return count;
}

EXPORT int linear(void *out, const void *x, int type, int rows, const Matrix *matrix, int gated) {
    Batch batches[CEIL_DIV(rows, MAX_INPUTS)];
    int count = cut_batches(batches, 0, 0, rows);
    Product p = {matrix, .batches = batches, .batch_count = count, .gated = gated, .out = out, .type = type};
    int status = project(p, prepare_inputs(x, type, rows, 1, matrix));
    note_product(matrix);
    return status;
}

// Two rounded terms hold an input to about 16 bits, for far less than floats cost.
EXPORT int precise_linear(float *out, const void *x, int type, int rows, const Matrix *matrix) {
    long terms = is_rounded(type, matrix) ? 2 : 1, width = matrix->out;
    Batch batches[CEIL_DIV(rows * terms, MAX_INPUTS)];
    int count = cut_batches(batches, 0, 0, rows * terms);
    float *sums = malloc(rows * terms * width * sizeof(float));
    Product p = {matrix, .batches = batches, .batch_count = count, .out = sums, .type = FLOAT32};
    int status = sums ? project(p, prepare_inputs(x, type, rows, terms, matrix)) : DECLINED;
    note_product(matrix);
    memset(out, 0, rows * width * sizeof(float));
    for (long term = 0; status == DONE && term < rows * terms; term++)
        for (long i = 0; i < width; i++) out[term / terms * width + i] += sums[term * width + i];
    free(sums);
    return status;
}

// The experts' second product. Its inputs are routes, sorted by expert.
typedef struct {
    Product product;
    const int *route_rows;
    const float *route_weights;
    int rows;
    Pair *totals;  // [tiles, rows]
} Mixture;

// An item is a few tiles of every expert. It owns those columns of the output, so it needs no lock, and each
// row adds up its experts in the order of their ids.
static void mix_item(const void *job, int item, int next) {
    const Mixture *mixture = job;
    const Product *p = &mixture->product;
    long start = item * p->item_tiles, end = MIN(start + p->item_tiles, p->tiles), rows = mixture->rows;
    const void *inputs[MAX_INPUTS];
    Pair sums[MAX_INPUTS];
    memset(mixture->totals + start * rows, 0, (end - start) * rows * sizeof(Pair));
    for (int batch = 0; batch < p->batch_count; batch++) {
        Batch routes = p->batches[batch];
        gather_inputs(inputs, p, routes);
        for (long index = start; index < end; index++) {
            Tile after = index + 1 < end              ? tile_of(p, batch, index + 1)
                         : batch + 1 < p->batch_count ? tile_of(p, batch + 1, start)
                                                      : first_tile_of(p, next);
            Tile tile = tile_of(p, batch, index);
            multiply_tile(p->matrix, tile, after, inputs, routes.count, p->inputs.rounded, sums);
            for (int i = 0, route = routes.first; i < routes.count; i++, route++) {
                vfloat *total = mixture->totals[index * rows + mixture->route_rows[route]];
                vfloat weight = splat(mixture->route_weights[route]);
                for (int side = 0; side < 2; side++)
                    total[side] = mul_add(sums[i][side], weight, total[side]);
            }
        }
    }
    long width = p->matrix->out;
    for (long row = 0; row < rows; row++)
        for (long index = start, column = start * TILE; index < end; index++, column += TILE) {
            const vfloat *total = mixture->totals[index * rows + row];
            store_row(p->out, p->type, row * width + column, MIN(width - column, TILE), total);
        }
}

static int mix(Mixture mixture, const void *hidden, int routes) {
    Product *p = &mixture.product;
    p->tiles = CEIL_DIV(p->matrix->out, TILE);
    // Wide items read longer runs of memory, and the inputs less often; narrow ones share the work more evenly.
    p->item_tiles = MAX(1, MIN(mixture.rows < MAX_INPUTS ? 8 : 4, p->tiles / (4 * thread_count())));
    p->batch_items = CEIL_DIV(p->tiles, p->item_tiles);
    p->inputs = prepare_inputs(hidden, p->type, routes, 1, p->matrix);
    mixture.totals = aligned_alloc(sizeof(Pair), sizeof(Pair) * p->tiles * mixture.rows);
    int status = p->inputs.data && mixture.totals ? DONE : DECLINED;
    if (status == DONE) share_work(mix_item, &mixture, p->batch_items);
    free(p->inputs.data), free(mixture.totals);
    return status;
}

EXPORT int experts(
    void *out, const void *x, int type, int rows, const int *ids, const float *weights, int slots,
    const Matrix *gate_up, const Matrix *down
) {
    // A counting sort of the routes by expert. `places` holds counts first, then each one's next free place.
    int count = gate_up->experts, places[count], routes = 0;
    memset(places, 0, sizeof places);
    for (int slot = 0; slot < rows * slots; slot++) {
        if (weights[slot] == 0) continue;
        if (ids[slot] < 0 || ids[slot] >= count) return DECLINED;
        places[ids[slot]]++, routes++;
    }
    if (!routes) {
        memset(out, 0, size_of(type) * rows * down->out);
        return DONE;
    }
    int *route_rows = malloc(routes * sizeof(int)), batch_count = 0, status = DECLINED;
    float *route_weights = malloc(routes * sizeof(float));
    Batch *batches = malloc(routes * sizeof(Batch));
    void *hidden = malloc(size_of(type) * routes * down->in);
    if (route_rows && route_weights && batches && hidden) {
        for (int expert = 0, first = 0; expert < count; expert++) {
            int own = places[expert];
            batch_count += cut_batches(batches + batch_count, expert, first, own);
            places[expert] = first, first += own;
        }
        for (int slot = 0; slot < rows * slots; slot++) {
            if (weights[slot] == 0) continue;
            int route = places[ids[slot]]++;
            route_rows[route] = slot / slots, route_weights[route] = weights[slot];
        }
        Product first = {gate_up, .sources = route_rows, batches, batch_count, .gated = true, hidden, type};
        Product second = {down, .batches = batches, batch_count, .out = out, type};
        status = project(first, prepare_inputs(x, type, rows, 1, gate_up));
        if (status == DONE) status = mix((Mixture){second, route_rows, route_weights, rows}, hidden, routes);
    }
    free(route_rows), free(route_weights), free(batches), free(hidden);
    return status;
}
