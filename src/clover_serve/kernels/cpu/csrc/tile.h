// The matrix product that every large kernel is built on.
//
// Weights are read where MLX keeps them. A *panel* is LANES rows of a matrix, transposed so that each lane is
// one output: once, by interleave.c, or else on the fly. A *tile* is two panels. An input is broadcast to all
// lanes, so nothing is summed across a vector. Each output adds up its terms from left to right, which makes it
// independent of the layout and of how many inputs there are.
#pragma once

#include "panel.h"

// Rows of activations as `multiply_tile` reads them: floats, or blocks rounded to 8 bits.
typedef struct {
    uint8_t *data;  // the caller frees it; NULL if memory ran out
    long stride;
    bool rounded;
} Inputs;

// Only 16-bit activations that meet quantized weights are rounded.
INLINE bool is_rounded(int type, const Matrix *matrix) { return matrix->bits && type != FLOAT32; }

// Each row becomes `terms` inputs: a second one is the rounding error of the first, rounded in its turn.
Inputs prepare_inputs(const void *x, int type, int rows, int terms, const Matrix *matrix);

// The two panels that follow row `first`, cut off at row `end`.
INLINE Tile adjacent_panels(long first, long end) {
    long second = MIN(first + LANES, end);
    return (Tile){{first, second}, {(int)(second - first), (int)MIN(end - second, LANES)}};
}

// sums[i] = the tile's rows times inputs[i]. Meanwhile `next`, which may be empty, is fetched from memory.
void multiply_tile(
    const Matrix *matrix, Tile tile, Tile next, const void *const *inputs, int count, bool rounded, Pair *sums
);
