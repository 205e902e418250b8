// What tile.c and fp4.c are made of: rounded inputs, panels of weights, and sums in registers.
#pragma once

#include "simd.h"

#define TILE (2 * LANES)

// The most inputs of one `multiply_tile`: their sums and values stay in the core's own cache.
#define MAX_INPUTS 96

// Mirrored in structs.py.
typedef struct {
    const uint8_t *weight, *scales, *biases;
    const float *row_scales;  // only FP4 weights have them
    int experts, out, in;
    int bits, group;  // 0 for dense weights
    int panel_rows;   // LANES if the weight, scales and biases are interleaved, else 0
    int type;         // of the scales and biases, or of dense weights
} Matrix;

typedef struct {
    long first[2];  // each panel's first row, counted through all experts
    int rows[2];    // how many of its lanes are real
} Tile;

// One vector for each panel of a tile.
typedef vfloat Pair[2];

#define BLOCK 32  // activations that share one scale

// BLOCK activations, rounded to scale * code.
typedef struct {
    int32_t codes[BLOCK / 4];  // signed bytes, in the order of `unpack_block`
    float scale, offset;       // as `dots_scaled` wants them
    union {
        float group_sum;    // of the rounded values so far in this group of weights; it meets the bias
        int16_t starts[2];  // for FP4 weights: where the sum over each 16 activations starts
    };
} Block;

// ---- Reading weights

// A panel's rows in one of the matrix's arrays.
typedef struct {
    const uint8_t *data;
    long stride;
    int rows;
    bool at_edge;  // a whole read could pass the end of the array
    bool interleaved;
} Panel;

INLINE Panel panel_of(const Matrix *matrix, const uint8_t *array, long stride, Tile tile, int side) {
    long rows_after = (long)matrix->experts * matrix->out - tile.first[side] - LANES;
    bool at_edge = rows_after * stride < (long)(2 * sizeof(quad));
    return (Panel){array + tile.first[side] * stride, stride, tile.rows[side], at_edge, matrix->panel_rows};
}

NOINLINE void copy_edge(quad rows[LANES], Panel panel, long offset) {
    memset(rows, 0, LANES * sizeof(quad));
    for (int row = 0; row < panel.rows && offset < panel.stride; row++)
        memcpy(&rows[row], panel.data + row * panel.stride + offset, MIN(panel.stride - offset, 16));
}

// The 4 words at byte `offset` of each row. What lies past the end of a row, or of the panel, means nothing.
INLINE void read_words(vword words[4], const Panel *panel, long offset) {
    if (panel->interleaved) {
        UNROLL for (int word = 0; word < 4; word++)
            words[word] = load_words(panel->data + MIN(offset + 4 * word, panel->stride - 4) * LANES);
    } else if (LIKELY(!panel->at_edge)) {
        load_columns(words, panel->data + offset, panel->stride);
    } else {
        quad rows[LANES];
        copy_edge(rows, *panel, offset);
        load_columns(words, (const uint8_t *)rows, sizeof(quad));
    }
}

// A block's codes, one to a byte, 4 columns to a lane.
typedef vword Codes[BLOCK / 4][2];

// At 4 bits, each 8 columns are unpacked with their even ones first.
INLINE int four_bit_column(int place) { return place / 8 * 8 + place % 4 * 2 + place / 4 % 2; }

// Memory is fetched a few lines at each step of the arithmetic, so that neither waits for the other.
typedef struct {
    const uint8_t *panels[2];
    long done, bytes, step;
} Prefetch;

INLINE Prefetch plan_prefetch(const uint8_t *array, long stride, Tile next, int steps) {
    long bytes = next.rows[0] * stride, step = CEIL_DIV(LANES * stride, steps * CACHE_LINE) * CACHE_LINE;
    return (Prefetch){{array + next.first[0] * stride, array + next.first[1] * stride}, 0, bytes, step};
}

INLINE void prefetch_step(Prefetch *p) {
    long done = p->done;
    for (long end = MIN(done + p->step, p->bytes); done < end; done += CACHE_LINE) {
        prefetch_once(p->panels[0], done);
        prefetch_once(p->panels[1], done);
    }
    p->done = done;
}

// ---- Arithmetic

// Inputs whose sums stay in registers.
#define MOST_HELD 6
#define HELD (LANES == 16 ? MOST_HELD : 5)

// How many of `left` inputs to hold next. Two even passes beat a full one and a thin one.
INLINE int next_held(int left) { return left <= HELD ? left : left < 2 * HELD ? (left + 1) / 2 : HELD; }

// Calls `function` with `held` as a constant, so that its loops over inputs unroll into registers.
#define WITH_CONSTANT(held, function, ...)                           \
    switch (held) {                                                  \
        case 1: function(1, __VA_ARGS__); break;                     \
        case 2: function(2, __VA_ARGS__); break;                     \
        case 3: function(3, __VA_ARGS__); break;                     \
        case 4: function(4, __VA_ARGS__); break;                     \
        case 5: if (HELD >= 5) function(5, __VA_ARGS__); break;      \
        case 6: if (HELD >= 6) function(6, __VA_ARGS__); break;      \
    }

#define EACH_INPUT UNROLL for (int i = 0; i < held; i++)
#define EACH_SUM EACH_INPUT UNROLL for (int side = 0; side < 2; side++)

// Like `multiply_tile` for rounded inputs. Returns false, having done nothing, for a case that it does not serve.
bool multiply_gemv(const Matrix *m, Tile tile, Tile next, const void *const *inputs, int count, Pair *sums);

// sums[i] += the sum over d < depth of columns[d] * inputs[i][offset + d], for float inputs.
void accumulate_floats(
    const Pair *columns, int depth, const void *const *inputs, int offset, int count, Pair *sums
);
