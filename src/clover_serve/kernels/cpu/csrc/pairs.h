// Attention's two products on pairs of bfloat16, which some processors multiply twice as fast as floats.
//
// A word holds two neighbouring terms of a sum. Their products are exact, and are added up in float32.
#pragma once

#include "panel.h"

#define KEY_BLOCK 64

// One query's scores for a block of keys, and later their weights.
typedef vfloat Scores[KEY_BLOCK / LANES];

// Whether rows of this type and width are multiplied in pairs. If not, the functions below do not exist.
INLINE bool in_pairs(int type, int dim) { return HAS_PAIRS && type == BFLOAT16 && dim % TILE == 0; }

// Up to KEY_BLOCK keys or values. While they are multiplied, as many from `next` on are fetched from memory.
typedef struct {
    const uint8_t *rows, *next;
    int count, dim;
} KeyBlock;

// scores[i] = the keys times queries[i], which are bfloat16 too.
void score_pairs(KeyBlock keys, const void *const *queries, int count, Scores *scores);

// sums[tile * count + i] += the values times weights[i], which are bfloat16.
void add_value_pairs(KeyBlock values, const void *const *weights, int count, Pair *sums);
