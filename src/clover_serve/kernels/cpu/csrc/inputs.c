// Rows of activations, made ready for the tile product.
#include "fp4.h"
#include "pool.h"
#include "tile.h"

// Reorders two runs of 8 bytes, each to 0 2 4 6 1 3 5 7.
INLINE void put_evens_first(int32_t words[4]) {
    uint64_t __attribute__((vector_size(16))) bytes, swap;
    memcpy(&bytes, words, sizeof bytes);
    swap = (bytes ^ bytes >> 8) & 0x0000FF000000FF00;
    bytes ^= swap ^ swap << 8;
    swap = (bytes ^ bytes >> 16) & 0x00000000FFFF0000;
    bytes ^= swap ^ swap << 16;
    memcpy(words, &bytes, sizeof bytes);
}

// The scale that rounds a block best. Each lane tries one, which takes the largest value to the code 127 - lane.
// Rounding errors are nearly independent between them, so the best is well below the average.
INLINE float best_scale(const vfloat *values) {
    vfloat largest = splat(1e-30f), codes, errors[2] = {0};
    vword lanes;
    UNROLL for (int i = 0; i < BLOCK / LANES; i++)
        largest = larger(largest, (vfloat)((vword)values[i] & 0x7FFFFFFF));
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane, codes[lane] = 127 - lane;
    // Two clear low bits make the offset exact.
    vfloat scales = (vfloat)((vword)(lane_max(largest) / codes) & ~3u), inverses = 1 / scales;
    _Pragma("GCC unroll 4") for (int i = 0; i < BLOCK; i++) {
        vfloat value = splat(((const float *)values)[i]);
        vfloat error = mul_add(value, inverses, MAGIC - mul_add(value, inverses, splat(MAGIC)));
        errors[i % 2] = mul_add(error, error, errors[i % 2]);
    }
    // Each error carries its lane in its lowest bits.
    vword ranks = (vword)((errors[0] + errors[1]) / (codes * codes) + 1e-9f) & -LANES | lanes;
    return scales[((vword)splat(lane_max(-(vfloat)ranks)))[0] % LANES];
}

// Rounds a row, and leaves in it what the rounding lost. Separate passes, so that no block waits for its own scale.
static void round_row(Block *blocks, vfloat *row, const Matrix *matrix) {
    int count = matrix->in / BLOCK, group_blocks = matrix->group / BLOCK;
    for (long block = 0; block < count; block++) blocks[block].scale = best_scale(row + block * BLOCK / LANES);
    float group_sum = 0;
    for (long block = 0; block < count; block++) {
        float scale = blocks[block].scale, inverse = 1 / scale;
        vfloat sum = {0};
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            vfloat *values = row + (block * BLOCK + i) / LANES;
            vfloat rounded = mul_add(*values, splat(inverse), splat(MAGIC));
            *values = mul_add(MAGIC - rounded, splat(scale), *values);
            quad codes = low_bytes((vword)rounded);
            memcpy(&blocks[block].codes[i / 4], &codes, LANES);
            sum += rounded - MAGIC;
        }
        group_sum = (block & (group_blocks - 1) ? group_sum : 0) + lane_sum(sum) * scale;
        blocks[block].offset = -MAGIC * scale, blocks[block].group_sum = group_sum;
    }
    if (matrix->bits == 4)
        for (long block = 0; block < count; block++)
            UNROLL for (int i = 0; i < BLOCK / 4; i += 4) put_evens_first(&blocks[block].codes[i]);
    if (matrix->row_scales) start_fp4_sums(blocks, count);
}

typedef struct {
    Inputs inputs;
    const void *x;
    const Matrix *matrix;
    int type, rows, terms;
} Preparation;

#define PREPARED_ROWS 4

static void prepare_rows(const void *job, int item, int next) {
    const Preparation *p = job;
    long width = p->matrix->in;
    vfloat values[p->inputs.rounded ? width / LANES : 1];
    for (long row = item * PREPARED_ROWS; row < MIN((item + 1) * PREPARED_ROWS, p->rows); row++) {
        uint8_t *to = p->inputs.data + row * p->terms * p->inputs.stride;
        load_row(p->inputs.rounded ? values : (vfloat *)to, p->x, p->type, row * width, width);
        for (int term = 0; p->inputs.rounded && term < p->terms; term++)
            round_row((Block *)(to + term * p->inputs.stride), values, p->matrix);
    }
}

Inputs prepare_inputs(const void *x, int type, int rows, int terms, const Matrix *matrix) {
    Inputs inputs = {.rounded = is_rounded(type, matrix)};
    // The spare line keeps rows of floats from all falling into the same few cache sets.
    long bytes =
        inputs.rounded ? matrix->in / BLOCK * sizeof(Block) : matrix->in * sizeof(float) + CACHE_LINE;
    inputs.stride = CEIL_DIV(bytes, CACHE_LINE) * CACHE_LINE;
    inputs.data = aligned_alloc(CACHE_LINE, rows * terms * inputs.stride);
    Preparation job = {inputs, x, matrix, type, rows, terms};
    if (inputs.data) share_work(prepare_rows, &job, CEIL_DIV(rows, PREPARED_ROWS));
    return inputs;
}
