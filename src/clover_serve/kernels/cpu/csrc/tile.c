// The tile product for dense and affine weights.
#include "tile.h"

#include "fp4.h"

#define SPAN_GROUPS 8    // groups whose scales are unpacked together
#define MAX_GROUP 128    // weights that share one scale
#define FLOAT_DEPTH 128  // columns unpacked to floats at a time

// ---- Reading weights

// Columns of floats, written to one side of `to`. `count` is rounded up to a multiple of 8 at most.
INLINE void unpack_floats_of(Pair *to, int side, Panel panel, int type, int first, int count) {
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

static void unpack_floats(Pair *to, int side, Panel panel, int type, int first, int count) {
    if (type == BFLOAT16)
        unpack_floats_of(to, side, panel, BFLOAT16, first, count);
    else
        unpack_floats_of(to, side, panel, type, first, count);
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

// One block's dot products. They are widened after each `run` of parts. Whole bytes go in two `planes` of 4 bits.
INLINE void block_dots(vint totals[][2], int held, Codes codes, const Block *const *x, long block, int run, int planes) {
    EACH_SUM totals[i][side] = (vint){0};
    UNROLL for (int plane = 0; plane < planes; plane++) UNROLL for (int first = 0; first < BLOCK / 4; first += run) {
        vint dots[MOST_HELD][2];
        EACH_SUM dots[i][side] = dots_start();
        UNROLL for (int part = first; part < first + run; part++) EACH_SUM {
            vword own = codes[part][side] >> 4 * plane & (planes > 1 ? 0x0F0F0F0Fu : ~0u);
            dots[i][side] = dots_add(dots[i][side], own, broadcast(&x[i][block].codes[part]));
        }
        EACH_SUM totals[i][side] += (vint)((vword)dots_total(dots[i][side]) << 4 * plane);
    }
}

INLINE void add_blocks(
    int held, Chunk chunk, const void *const *inputs, Pair *sums, Prefetch *ahead, int run, int planes
) {
    Pair total[MOST_HELD];
    const Block *x[MOST_HELD];
    EACH_SUM total[i][side] = sums[i][side], x[i] = (const Block *)inputs[i] + chunk.first;
    const Pair *scale = chunk.scales, *bias = chunk.biases;
    for (long block = 0; block < chunk.blocks; scale++, bias++) {
        prefetch_step(ahead);
        for (long end = block + (1 << chunk.group_shift); block < end; block++) {
            vint dots[MOST_HELD][2];
            block_dots(dots, held, chunk.codes[block], x, block, run, planes);
            EACH_SUM {
                vfloat product = dots_scaled(dots[i][side], x[i][block].scale, x[i][block].offset);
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
        if (WIDE_DOTS || bits <= 4) {
            WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, 8, 1)
        } else if (bits == 5) {
            WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, 4, 1)
        } else if (bits == 6) {
            WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, 2, 1)
        } else {
            WITH_CONSTANT(held, add_blocks, chunk, inputs + i, sums + i, ahead, 8, 2)
        }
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
