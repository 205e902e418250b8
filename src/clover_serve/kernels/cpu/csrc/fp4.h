// NVFP4 and MXFP4 weights.
#pragma once

#include "panel.h"

void dequantize_fp4_row(float *row, const Matrix *matrix, long index);
void start_fp4_sums(Block *blocks, int count);

// Like `multiply_tile`, onto sums of zero.
void multiply_fp4(
    const Matrix *matrix, Tile tile, Tile next, const void *const *inputs, int count, bool rounded, Pair *sums
);
