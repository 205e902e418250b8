// The matrix-vector product of decoding: a few rounded inputs, and 4-bit weights in groups of 64.
//
// With so few inputs, storing the unpacked codes costs more than using them. Here they go straight from memory
// into the products. The sums are those of tile.c, to the bit.
#include "panel.h"

#define GROUP_BYTES 32  // of one row's codes
#define SPAN 8          // groups whose scales are one read

typedef struct {
    const uint8_t *codes, *scales, *biases;
} Rows;

INLINE Rows rows_from(const Matrix *m, long row) {
    long groups = row * (m->in / (2 * BLOCK));
    return (Rows){m->weight + groups * GROUP_BYTES, m->scales + groups * 2, m->biases + groups * 2};
}

INLINE void read_span(vfloat values[SPAN], const uint8_t *rows, long stride) {
    vword words[4];
    load_columns(words, rows, stride);
    UNROLL for (int i = 0; i < SPAN; i++) values[i] = widen(words[i / 2] >> 16 * (i % 2), BFLOAT16);
}

// Meanwhile it fetches `next`, a panel of the same size.
INLINE void multiply_panel(
    int held, Rows rows, Rows next, long groups, const void *const *inputs, Pair *sums, int side
) {
    vfloat total[MOST_HELD], scales[SPAN], biases[SPAN];
    const Block *x[MOST_HELD];
    EACH_INPUT total[i] = splat(0), x[i] = inputs[i];
    for (long group = 0; group < groups; group++) {
        if (group % SPAN == 0) {
            read_span(scales, rows.scales + 2 * group, 2 * groups);
            read_span(biases, rows.biases + 2 * group, 2 * groups);
            UNROLL for (int byte = 0; byte < 2 * SPAN * LANES; byte += CACHE_LINE)
                prefetch(next.scales, 2 * group * LANES + byte), prefetch(next.biases, 2 * group * LANES + byte);
        }
        UNROLL for (int byte = 0; byte < GROUP_BYTES * LANES; byte += CACHE_LINE)
            prefetch(next.codes, group * GROUP_BYTES * LANES + byte);
        UNROLL for (int block = 0; block < 2; block++) {
            vword words[4];
            vint dots[MOST_HELD];
            load_columns(words, rows.codes + group * GROUP_BYTES + block * sizeof(quad), groups * GROUP_BYTES);
            EACH_INPUT dots[i] = dots_start();
            UNROLL for (int part = 0; part < BLOCK / 4; part++) {
                vword codes = words[part / 2] >> 4 * (part % 2) & 0x0F0F0F0F;
                EACH_INPUT dots[i] = dots_add(dots[i], codes, (vint){0} + x[i][block].codes[part], true);
            }
            EACH_INPUT {
                vfloat product = dots_scaled(dots[i], x[i][block].scale, x[i][block].offset, true);
                total[i] = mul_add(product, scales[group % SPAN], total[i]);
            }
        }
        EACH_INPUT total[i] = mul_add(splat(x[i][1].group_sum), biases[group % SPAN], total[i]), x[i] += 2;
    }
    EACH_INPUT sums[i][side] = total[i];
}

bool multiply_gemv(const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums) {
    bool usual = m->bits == 4 && m->group == 2 * BLOCK && m->type == BFLOAT16 && !m->row_scales;
    bool whole = m->in % (SPAN * 2 * BLOCK) == 0 && tile.rows[0] == LANES && tile.rows[1] == LANES;
    // It pays with AVX2. With AVX-512, tile.c is as fast.
    if (LANES != 8 || count > HELD || !usual || !whole) return false;
    for (int side = 0; side < 2; side++) {
        Rows rows = rows_from(m, tile.first[side]), ahead = rows_from(m, next.first[side]);
        WITH_CONSTANT(count, multiply_panel, rows, ahead, m->in / (2 * BLOCK), inputs, sums, side)
    }
    return true;
}
