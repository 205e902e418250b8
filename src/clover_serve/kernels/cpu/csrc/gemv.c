// The product that nearly all the time goes to: rounded inputs, and interleaved 4-bit weights in groups of 64.
//
// The codes go straight from memory into the dot products. The sums are those of tile.c, to the bit.
#include "panel.h"

#define GROUP (2 * BLOCK)
#define GROUP_BYTES (GROUP / 2 * LANES)  // of a panel's codes
#define CODE_BYTES_PER_SCALE_BYTE (GROUP / 4)

// Where a panel starts in each array.
typedef struct {
    const uint8_t *codes, *scales, *biases;
} Stream;

INLINE Stream stream_from(const Matrix *m, long row) {
    long groups = row * (m->in / GROUP);
    return (Stream){m->weight + groups * (GROUP / 2), m->scales + groups * 2, m->biases + groups * 2};
}

// A word holds the scales, or the biases, of two groups.
INLINE vfloat group_values(const uint8_t *panel, long group, int type) {
    return widen(load_words(panel + group / 2 * sizeof(vword)) >> 16 * (group % 2), type);
}

// Prefetching runs through the next tile. Each pass over this one takes a share, so that memory is never idle.
typedef struct {
    const Stream *panels;
    unsigned long done, step;  // bytes of codes: so far, and for each line that a pass reads
} Lookahead;

#define EACH_SIDE UNROLL for (int side = 0; side < sides; side++)

// `sides` panels times `held` inputs. The first panel's sums go to side `first`.
INLINE void multiply_panels(
    int held, int sides, const Stream *panels, Lookahead ahead, long groups, const void *const *inputs, Pair *sums,
    int first
) {
    Pair total[MOST_HELD];
    const Block *x[MOST_HELD];
    EACH_INPUT EACH_SIDE total[i][side] = splat(0), x[i] = inputs[i];
    for (long group = 0; group < groups; group++) {
        EACH_SIDE {
            prefetch_once(ahead.panels[side].scales, ahead.done / CODE_BYTES_PER_SCALE_BYTE);
            prefetch_once(ahead.panels[side].biases, ahead.done / CODE_BYTES_PER_SCALE_BYTE);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            long block = 2 * group + half;
            vint dots[MOST_HELD][2];
            EACH_INPUT EACH_SIDE dots[i][side] = dots_start();
            UNROLL for (int part = 0; part < BLOCK / 4; part++) {
                if (part * sizeof(vword) % (2 * CACHE_LINE) == 0) {
                    EACH_SIDE prefetch_once(ahead.panels[side].codes, ahead.done);
                    ahead.done += ahead.step;
                }
                vword codes[2];
                EACH_SIDE {
                    vword words = load_words(panels[side].codes + (block * 4 + part / 2) * sizeof(vword));
                    codes[side] = words >> 4 * (part % 2) & 0x0F0F0F0F;
                }
                EACH_INPUT {
                    vint four = broadcast(&x[i][block].codes[part]);
                    EACH_SIDE dots[i][side] = dots_add(dots[i][side], codes[side], four, true);
                }
            }
            EACH_SIDE {
                vfloat scales = group_values(panels[side].scales, group, BFLOAT16);
                EACH_INPUT {
                    vfloat product = dots_scaled(dots[i][side], x[i][block].scale, x[i][block].offset, true);
                    total[i][side] = mul_add(product, scales, total[i][side]);
                }
            }
        }
        EACH_SIDE {
            vfloat biases = group_values(panels[side].biases, group, BFLOAT16);
            EACH_INPUT total[i][side] = mul_add(splat(x[i][2 * group + 1].group_sum), biases, total[i][side]);
        }
    }
    EACH_INPUT EACH_SIDE sums[i][first + side] = total[i][side];
}

bool multiply_gemv(const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums) {
    if (!m->panel_rows || m->bits != 4 || m->group != GROUP || m->type != BFLOAT16 || m->row_scales) return false;
    Stream panels[2], upcoming[2];
    for (int side = 0; side < 2; side++)
        panels[side] = stream_from(m, tile.first[side]), upcoming[side] = stream_from(m, next.first[side]);
    long groups = m->in / GROUP;
    if (count == 1) {  // only memory limits one input, and it is read fastest from one place at a time
        for (int side = 0; side < 2; side++)
            multiply_panels(1, 1, panels + side, (Lookahead){upcoming + side, 0, CACHE_LINE}, groups, inputs, sums, side);
        return true;
    }
    Lookahead ahead = {upcoming, 0, CEIL_DIV(CACHE_LINE, CEIL_DIV(count, HELD))};
    for (int i = 0, held; i < count; i += held) {
        held = next_held(count - i);
        WITH_CONSTANT(held, multiply_panels, 2, panels, ahead, groups, inputs + i, sums + i, 0)
        ahead.done += ahead.step * (groups * GROUP_BYTES / CACHE_LINE);
    }
    return true;
}
