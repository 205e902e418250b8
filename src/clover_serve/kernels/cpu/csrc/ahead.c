#include "ahead.h"

#include <stdatomic.h>

#define SLOT_BITS 12
#define STEP_BYTES (32 << 10)  // a microsecond's worth, which is how late a worker may be for the next job
#ifndef MOST_BYTES
#define MOST_BYTES (12 << 20)  // more would push the first out again
#endif

// A matrix's arrays. Every field is a hint, so a reader may see a mix of two.
typedef struct {
    _Atomic(const uint8_t *) weight, scales, biases;
    atomic_long bytes, codes_per_scale;  // the latter in bytes of each
} Extent;

static Extent followers[1 << SLOT_BITS];  // by the hash of the matrix before
static _Atomic(Extent *) expected = followers;
static _Alignas(128) atomic_long fetched;

void note_product(const Matrix *m) {
    Extent *own = expected;
    long bytes = (long)m->out * m->in * (m->bits ? m->bits : 8 * size_of(m->type)) / 8;
    own->weight = m->weight, own->scales = m->scales, own->biases = m->biases, own->bytes = MIN(bytes, MOST_BYTES);
    own->codes_per_scale = m->group * m->bits / 8 / (m->row_scales ? 1 : size_of(m->type));
    expected = followers + ((uintptr_t)m->weight * 0x9E3779B97F4A7C15ull >> (64 - SLOT_BITS));
    fetched = 0;
}

static void fetch(const uint8_t *array, long first, long end) {
    for (; array && first < end; first += CACHE_LINE) prefetch(array, first);
}

bool read_ahead(void) {
    const Extent *next = expected;
    if (fetched >= next->bytes) return false;
    long first = atomic_fetch_add(&fetched, STEP_BYTES), end = first + STEP_BYTES, ratio = next->codes_per_scale;
    fetch(next->weight, first, end);
    if (ratio) fetch(next->scales, first / ratio, end / ratio), fetch(next->biases, first / ratio, end / ratio);
    return true;
}
