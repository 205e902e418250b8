#include "pairs.h"

#include "tile.h"

#if HAS_PAIRS
#define PAIRS_HELD 8  // a KV head's queries in one row, and enough sums to hide the instruction's latency

// Prefetching, spread over all the passes that inputs make: two lines at each step, if there is only one.
typedef struct {
    const uint8_t *at;
    long step;
} Lookahead;

INLINE void add_pairs_of(
    int held, const Pair *columns, int depth, const void *const *inputs, Pair *sums, Lookahead *ahead
) {
    Pair total[PAIRS_HELD];
    const uint32_t *x[PAIRS_HELD];
    const uint8_t *at = ahead->at;
    EACH_SUM total[i][side] = sums[i][side], x[i] = inputs[i];
    for (long d = 0, step = ahead->step; d < depth; d++, at += step) {
        prefetch_once(at, 0), prefetch_once(at, CACHE_LINE);
        vword both[2] = {(vword)columns[d][0], (vword)columns[d][1]};
        EACH_SUM total[i][side] = pairs_add(total[i][side], both[side], (vword){0} + x[i][d]);
    }
    EACH_SUM sums[i][side] = total[i][side];
    ahead->at = at;
}

NOINLINE void accumulate_pairs(
    const Pair *columns, int depth, const void *const *inputs, int count, Pair *sums, Lookahead *ahead
) {
    int i = 0;
    for (; i + PAIRS_HELD <= count; i += PAIRS_HELD)
        add_pairs_of(PAIRS_HELD, columns, depth, inputs + i, sums + i, ahead);
    for (int held; i < count; i += held) {
        held = next_held(count - i);
        WITH_CONSTANT(held, add_pairs_of, columns, depth, inputs + i, sums + i, ahead)
    }
}

INLINE Lookahead lookahead(KeyBlock block, int count) {
    return (Lookahead){block.next, 2 * CACHE_LINE / CEIL_DIV(count, PAIRS_HELD)};
}

void score_pairs(KeyBlock keys, const void *const *queries, int count, Scores *scores) {
    int depth = keys.dim / 2;
    Matrix matrix = {.experts = 1, .out = keys.count};
    Lookahead ahead = lookahead(keys, count);
    Pair columns[depth], sums[count];
    for (int key = 0; key < keys.count; key += TILE) {
        for (int side = 0; side < 2; side++) {
            Panel panel = panel_of(&matrix, keys.rows, 4 * depth, adjacent_panels(key, keys.count), side);
            if (panel.rows == LANES) panel.at_edge = false;  // its rows end with a whole read
            for (int d = 0; d < depth; d += 4) {
                vword words[4];
                read_words(words, &panel, 4 * d);
                UNROLL for (int word = 0; word < 4; word++) columns[d + word][side] = (vfloat)words[word];
            }
        }
        memset(sums, 0, sizeof sums);
        accumulate_pairs(columns, depth, queries, count, sums, &ahead);
        for (int i = 0; i < count; i++) memcpy(&scores[i][key / LANES], sums[i], sizeof(Pair));
    }
}

void add_value_pairs(KeyBlock values, const void *const *weights, int count, Pair *sums) {
    Lookahead ahead = lookahead(values, count);
    Pair columns[KEY_BLOCK / 2];
    long stride = 2 * values.dim;
    for (long tile = 0; tile < values.dim / TILE; tile++) {
        const uint8_t *row = values.rows + tile * sizeof(vword);
        for (int key = 0; key < values.count; key += 2, row += 2 * stride) {
            vword second = key + 1 < values.count ? load_words(row + stride) : (vword){0};
            zip_halves((vword *)columns[key / 2], load_words(row), second);
        }
        accumulate_pairs(columns, CEIL_DIV(values.count, 2), weights, count, sums + tile * count, &ahead);
    }
}
#endif
