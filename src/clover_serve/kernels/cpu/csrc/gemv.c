// The product that nearly all the time goes to: rounded inputs, and interleaved 4-bit weights in groups of 32 or 64.
//
// The codes go straight from memory into the dot products. The sums are those of tile.c, to the bit.
#include "panel.h"

#define STEP (2 * BLOCK)               // columns in one turn of the loop
#define STEP_BYTES (STEP / 2 * LANES)  // of a panel's codes

// Where a panel starts in each array.
typedef struct {
    const uint8_t *codes, *scales, *biases;
} Stream;

INLINE Stream stream_from(const Matrix *m, int group_size, long row) {
    long groups = row * (m->in / group_size);
    return (Stream){m->weight + row * (m->in / 2), m->scales + groups * 2, m->biases + groups * 2};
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
    int held, int sides, int group_size, const Stream *panels, Lookahead ahead, long steps,
    const void *const *inputs, Pair *sums, int first
) {
    Pair total[MOST_HELD];
    const Block *x[MOST_HELD];
    EACH_INPUT EACH_SIDE total[i][side] = splat(0), x[i] = inputs[i];
    for (long step = 0; step < steps; step++) {
        EACH_SIDE {
            prefetch_once(ahead.panels[side].scales, ahead.done / (group_size / 4));
            prefetch_once(ahead.panels[side].biases, ahead.done / (group_size / 4));
        }
        UNROLL for (int half = 0; half < 2; half++) {
            long block = 2 * step + half, group = group_size == STEP ? step : block;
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
                    EACH_SIDE dots[i][side] = dots_add(dots[i][side], codes[side], four);
                }
            }
            EACH_SIDE {
                vfloat scales = group_values(panels[side].scales, group, BFLOAT16);
                EACH_INPUT {
                    vfloat product = dots_scaled(dots_total(dots[i][side]), x[i][block].scale, x[i][block].offset);
                    total[i][side] = mul_add(product, scales, total[i][side]);
                }
            }
            if (half == 0 && group_size == STEP) continue;
            EACH_SIDE {
                vfloat biases = group_values(panels[side].biases, group, BFLOAT16);
                EACH_INPUT total[i][side] = mul_add(splat(x[i][block].group_sum), biases, total[i][side]);
            }
        }
    }
    EACH_INPUT EACH_SIDE sums[i][first + side] = total[i][side];
}

INLINE void multiply_groups(
    int group_size, const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums
) {
    Stream panels[2], upcoming[2];
    for (int side = 0; side < 2; side++) {
        panels[side] = stream_from(m, group_size, tile.first[side]);
        upcoming[side] = stream_from(m, group_size, next.first[side]);
    }
    long steps = m->in / STEP;
    if (count == 1) {  // only memory limits one input, and it is read fastest from one place at a time
        for (int side = 0; side < 2; side++) {
            Lookahead ahead = {upcoming + side, 0, CACHE_LINE};
            multiply_panels(1, 1, group_size, panels + side, ahead, steps, inputs, sums, side);
        }
        return;
    }
    Lookahead ahead = {upcoming, 0, CEIL_DIV(CACHE_LINE, CEIL_DIV(count, HELD))};
    for (int i = 0, held; i < count; i += held) {
        held = next_held(count - i);
        WITH_CONSTANT(held, multiply_panels, 2, group_size, panels, ahead, steps, inputs + i, sums + i, 0)
        ahead.done += ahead.step * (steps * STEP_BYTES / CACHE_LINE);
    }
}

bool multiply_gemv(const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums) {
    if (!m->panel_rows || m->bits != 4 || m->group > STEP || m->type != BFLOAT16 || m->row_scales) return false;
    if (m->group == STEP)
        multiply_groups(STEP, m, tile, next, inputs, count, sums);
    else
        multiply_groups(BLOCK, m, tile, next, inputs, count, sums);
    return true;
}
