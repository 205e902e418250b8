// The packed rows of keys and values that packed.py describes.
#pragma once

#include "simd.h"

#define GROUP_CODES 64

INLINE long packed_words(int dim, int bits) { return dim * bits / 32 + dim / GROUP_CODES; }

void unpack_rows(float *out, const uint32_t *rows, long count, int dim, int bits);
