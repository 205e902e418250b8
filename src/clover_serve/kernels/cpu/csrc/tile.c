// Rounding the inputs, and the tile product for dense and affine weights.
#include "tile.h"

#include "fp4.h"
#include "pool.h"

#define SPAN_GROUPS 8    // groups whose scales are unpacked together
#define MAX_GROUP 128    // weights that share one scale
#define FLOAT_DEPTH 128  // columns unpacked to floats at a time

// ---- Inputs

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

// Separate passes, so that no block waits for its own scale or for the block before it.
static void round_row(Block *blocks, const void *x, int type, long start, const Matrix *matrix) {
    int count = matrix->in / BLOCK, group_blocks = matrix->group / BLOCK;
    for (long block = 0; block < count; block++) {
        vfloat largest = splat(1e-30f);
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            vfloat values = load(x, type, start + block * BLOCK + i, LANES);
            largest = larger(largest, (vfloat)((vword)values & 0x7FFFFFFF));
        }
        // Two clear low bits make the offset exact.
        blocks[block].scale = ((vfloat)((vword)splat(lane_max(largest) * (1 / 127.0f)) & ~3u))[0];
    }
    float group_sum = 0;
    for (long block = 0; block < count; block++) {
        float scale = blocks[block].scale, inverse = 1 / scale;
        vfloat sum = {0};
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            vfloat values = load(x, type, start + block * BLOCK + i, LANES);
            vfloat rounded = mul_add(values, splat(inverse), splat(MAGIC));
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
    int type, rows;
} Preparation;

#define PREPARED_ROWS 16

static void prepare_rows(const void *job, int item, int next) {
    const Preparation *p = job;
    long width = p->matrix->in;
    for (long row = item * PREPARED_ROWS; row < MIN((item + 1) * PREPARED_ROWS, p->rows); row++) {
        void *to = p->inputs.data + row * p->inputs.stride;
        if (p->inputs.rounded)
            round_row(to, p->x, p->type, row * width, p->matrix);
        else
            load_row(to, p->x, p->type, row * width, width);
    }
}

Inputs prepare_inputs(const void *x, int type, int rows, const Matrix *matrix) {
    Inputs inputs = {.rounded = matrix->bits && type != FLOAT32};
    // The spare line keeps rows of floats from all falling into the same few cache sets.
    long bytes =
        inputs.rounded ? matrix->in / BLOCK * sizeof(Block) : matrix->in * sizeof(float) + CACHE_LINE;
    inputs.stride = CEIL_DIV(bytes, CACHE_LINE) * CACHE_LINE;
    inputs.data = aligned_alloc(CACHE_LINE, rows * inputs.stride);
    Preparation job = {inputs, x, matrix, type, rows};
    if (inputs.data) share_work(prepare_rows, &job, CEIL_DIV(rows, PREPARED_ROWS));
    return inputs;
}

// ---- Reading weights

// Columns of floats, written to one side of `to`. `count` is rounded up to a multiple of 8 at most.
static void unpack_floats(Pair *to, int side, Panel panel, int type, int first, int count) {
    vword words[4];
    for (int column = 0; column < count; column += 16 / size_of(type)) {
        read_words(words, &panel, (first + column) * size_of(type));
        UNROLL for (int word = 0; word < 4; word++) {
            if (type == FLOAT32) {
                to[column + word][side] = (vfloat)words[word];
            } else {
                to[column + 2 * word][side] = widen(words[word], type);
                to[column + 2 * word + 1][side] = widen(words[word] >> 16, type);
            }
        }
    }
}

// The columns come out in order, except that at 4 bits each 8 have their even ones first.
INLINE void unpack_block(Codes codes, int side, const Panel *panel, long block, int bits) {
    vword words[8];
    read_words(words, panel, block * 4 * bits);
    if (bits > 4) read_words(words + 4, panel, block * 4 * bits + sizeof(quad));
    UNROLL for (int part = 0; part < BLOCK / 4; part++) {
        int word = part * 4 * bits / 32, shift = part * 4 * bits % 32;
        if (bits == 8) {
            codes[part][side] = words[word];
        } else if (bits == 4) {
            codes[part][side] = words[word] >> 4 * (part % 2) & 0x0F0F0F0F;
        } else {
            vword four = words[word] >> shift, spread = {0};
            if (shift + 4 * bits > 32) four |= words[word + 1] << (32 - shift);
            UNROLL for (int byte = 0; byte < 4; byte++)
                spread |= four << byte * (8 - bits) & ((1u << bits) - 1) << 8 * byte;
            codes[part][side] = spread;
        }
    }
}

INLINE void unpack_blocks_of(
    Codes *codes, const Panel panels[2], int first, int count, Prefetch *ahead, int bits
) {
    for (int side = 0; side < 2; side++) {
        Panel panel = panels[side];
        for (int block = 0; block < count; block++) {
            if (block % 2 == 0) prefetch_step(ahead);
            unpack_block(codes[block], side, &panel, first + block, bits);
        }
    }
}

NOINLINE void unpack_blocks(
    Codes *codes, const Panel panels[2], int first, int count, Prefetch *ahead, int bits
) {
    switch (bits) {
        case 2: unpack_blocks_of(codes, panels, first, count, ahead, 2); break;
        case 3: unpack_blocks_of(codes, panels, first, count, ahead, 3); break;
        case 4: unpack_blocks_of(codes, panels, first, count, ahead, 4); break;
        case 5: unpack_blocks_of(codes, panels, first, count, ahead, 5); break;
        case 6: unpack_blocks_of(codes, panels, first, count, ahead, 6); break;
        default: unpack_blocks_of(codes, panels, first, count, ahead, 8);
    }
}

// ---- Arithmetic

// Whole groups of a tile, unpacked.
typedef struct {
    Codes *codes;
    const Pair *scales, *biases;
    int first, blocks;  // in blocks
    int group_shift;    // block >> group_shift is its group
} Chunk;

INLINE void add_blocks(
    int held, Chunk chunk, const void *const *inputs, Pair *sums, Prefetch *ahead, bool small
) {
    Pair total[MOST_HELD];
    const Block *x[MOST_HELD];
    EACH_SUM total[i][side] = sums[i][side], x[i] = (const Block *)inputs[i] + chunk.first;
    const Pair *scale = chunk.scales, *bias = chunk.biases;
    for (long block = 0; block < chunk.blocks; scale++, bias++) {
        prefetch_step(ahead);
        for (long end = block + (1 << chunk.group_shift); block < end; block++) {
            vint dots[MOST_HELD][2];
            EACH_SUM dots[i][side] = dots_start();
            UNROLL for (int part = 0; part < BLOCK / 4; part++) EACH_SUM {
                vint four = (vint){0} + x[i][block].codes[part];
                dots[i][side] = dots_add(dots[i][side], chunk.codes[block][part][side], four, small);
            }
            EACH_SUM {
                vfloat product = dots_scaled(dots[i][side], x[i][block].scale, x[i][block].offset, small);
                total[i][side] = mul_add(product, (*scale)[side], total[i][side]);
            }
        }
        EACH_SUM total[i][side] = mul_add(splat(x[i][block - 1].group_sum), (*bias)[side], total[i][side]);
    }
    EACH_SUM sums[i][side] = total[i][side];
}

NOINLINE void accumulate_blocks(
    Chunk chunk, int bits, const void *const *inputs, int count, Pair *sums, Prefetch *ahead
) {
    for (int i = 0, held; i < count; i += held) {
        held = next_held(count - i);
#ifndef __AVX512VNNI__
        if (bits <= 4) {
            WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, true)
            continue;
        }
#endif
        WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, false)
    }
}

// Float inputs meet the weights' exact values.
static void accumulate_dequantized(Chunk chunk, int bits, const void *const *inputs, int count, Pair *sums) {
    Pair columns[BLOCK];
    for (int block = 0; block < chunk.blocks; block++) {
        int group = block >> chunk.group_shift;
        for (int place = 0; place < BLOCK; place++) {
            int column = bits == 4 ? four_bit_column(place) : place;
            for (int side = 0; side < 2; side++) {
                vint codes = (vint)(chunk.codes[block][place / 4][side] >> 8 * (place % 4) & 0xFF);
                vfloat values = __builtin_convertvector(codes, vfloat);
                columns[column][side] = mul_add(values, chunk.scales[group][side], chunk.biases[group][side]);
            }
        }
        accumulate_floats(columns, BLOCK, inputs, (chunk.first + block) * BLOCK, count, sums);
    }
}

// ---- Tiles

static void multiply_dense(
    const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums
) {
    long stride = m->in * size_of(m->type);
    Panel panels[2] = {panel_of(m, m->weight, stride, tile, 0), panel_of(m, m->weight, stride, tile, 1)};
    int depth = count > 2 * HELD ? FLOAT_DEPTH : BLOCK;
    Prefetch ahead = plan_prefetch(m->weight, stride, next, 2 * CEIL_DIV(m->in, depth));
    Pair columns[FLOAT_DEPTH];
    for (int first = 0; first < m->in; first += depth) {
        for (int side = 0; side < 2; side++) {
            prefetch_step(&ahead);
            unpack_floats(columns, side, panels[side], m->type, first, MIN(depth, m->in - first));
        }
        accumulate_floats(columns, MIN(depth, m->in - first), inputs, first, count, sums);
    }
}

void multiply_tile(
    const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, bool rounded, Pair *sums
) {
    if (rounded && multiply_gemv(m, tile, next, inputs, count, sums)) return;
    memset(sums, 0, count * sizeof(Pair));
    if (!m->bits) {
        multiply_dense(m, tile, next, inputs, count, sums);
        return;
    }
    if (m->row_scales) {
        multiply_fp4(m, tile, next, inputs, count, rounded, sums);
        return;
    }
    int group_shift = __builtin_ctz(m->group / BLOCK), blocks = m->in / BLOCK, groups = blocks >> group_shift;
    int span = SPAN_GROUPS << group_shift, passes = rounded ? CEIL_DIV(count, HELD) : 0;
    long stride = (long)blocks * 4 * m->bits, scale_stride = groups * size_of(m->type);
    Panel panels[2] = {panel_of(m, m->weight, stride, tile, 0), panel_of(m, m->weight, stride, tile, 1)};
    Prefetch ahead = plan_prefetch(m->weight, stride, next, blocks + groups * passes);

    // Each group's scale, and its bias.
    const uint8_t *arrays[2] = {m->scales, m->biases};
    Pair affine[2][SPAN_GROUPS];
    Prefetch affine_ahead[2];
    for (int kind = 0; kind < 2; kind++)
        affine_ahead[kind] = plan_prefetch(arrays[kind], scale_stride, next, CEIL_DIV(groups, SPAN_GROUPS));

    Codes codes[SPAN_GROUPS * MAX_GROUP / BLOCK];
    for (int start = 0; start < blocks; start += span) {
        int group = start >> group_shift, end = MIN(start + span, blocks);
        for (int kind = 0; kind < 2; kind++) {
            prefetch_step(&affine_ahead[kind]);
            for (int side = 0; side < 2; side++) {
                Panel panel = panel_of(m, arrays[kind], scale_stride, tile, side);
                unpack_floats(affine[kind], side, panel, m->type, group, MIN(SPAN_GROUPS, groups - group));
            }
        }
        Chunk chunk = {codes, affine[0], affine[1], start, end - start, group_shift};
        unpack_blocks(codes, panels, start, end - start, &ahead, m->bits);
        if (rounded)
            accumulate_blocks(chunk, m->bits, inputs, count, sums, &ahead);
        else
            accumulate_dequantized(chunk, m->bits, inputs, count, sums);
    }
}
