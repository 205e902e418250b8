// Packing keys and values, and reading them back. The loops have fixed lengths, for the compiler to vectorize.
#include "packed.h"

#include "pool.h"

typedef union {
    float number;
    uint32_t bits;
} Word;

// The nearest float that bfloat16 can hold and that is no closer to zero.
INLINE Word outwards(float x) { return (Word){.bits = ((Word){x}.bits + 0xFFFF) & 0xFFFF0000}; }

static void hadamard(float *x, int dim) {
    for (int reach = 1; reach < dim; reach *= 2)
        for (int first = 0; first < dim; first += 2 * reach)
            for (int i = first; i < first + reach; i++) {
                float a = x[i], b = x[i + reach];
                x[i] = a + b, x[i + reach] = a - b;
            }
    float scale = 1 / sqrtf(dim);
    for (int i = 0; i < dim; i++) x[i] *= scale;
}

// `row` starts as zeros.
static void pack_row(uint32_t *row, const float *x, int dim, int bits) {
    float top = (1 << bits) - 1;
    for (int first = 0; first < dim; first += GROUP_CODES) {
        float least = 0, most = x[first];
        for (int i = first; i < first + GROUP_CODES; i++) least = MIN(least, x[i]), most = MAX(most, x[i]);
        Word bias = outwards(least), scale = outwards((most - bias.number) * (1 / top));
        for (int i = first; i < first + GROUP_CODES && scale.number > 0; i++) {
            float code = (x[i] - bias.number) / scale.number + MAGIC - MAGIC;
            row[i * bits / 32] |= (uint32_t)MIN(code, top) << i * bits % 32;
        }
        row[dim * bits / 32 + first / GROUP_CODES] = bias.bits | scale.bits >> 16;
    }
}

typedef struct {
    void *spread;     // [heads, rows, dim], as are the queries
    uint32_t *words;  // [2, KV heads, rows, words]
    const void *queries, *fresh;
    int type, heads, kv_heads, rows, dim, bits;
} Packing;

static void pack_item(const void *job, int row, int next) {
    const Packing *p = job;
    vfloat head[p->dim / LANES];
    for (long index = 0; index < p->heads + 2 * p->kv_heads; index++) {
        long kv = index - p->heads, slot = (kv < 0 ? index : kv) * p->rows + row;
        load_row(head, kv < 0 ? p->queries : p->fresh, p->type, slot * p->dim, p->dim);
        if (kv < p->kv_heads) hadamard((float *)head, p->dim);
        if (kv < 0)
            store_row(p->spread, p->type, slot * p->dim, p->dim, head);
        else
            pack_row(p->words + slot * packed_words(p->dim, p->bits), (float *)head, p->dim, p->bits);
    }
}

EXPORT int pack_heads(
    void *spread, uint32_t *words, const void *queries, const void *fresh, int type, int heads, int kv_heads,
    int rows, int dim, int bits
) {
    share_work(pack_item, &(Packing){spread, words, queries, fresh, type, heads, kv_heads, rows, dim, bits}, rows);
    return DONE;
}

void unpack_rows(float *restrict out, const uint32_t *restrict rows, long count, int dim, int bits) {
    for (; count > 0; count--, rows += packed_words(dim, bits))
        for (int group = 0; group < dim / GROUP_CODES; group++, out += GROUP_CODES) {
            const uint8_t *bytes = (const uint8_t *)rows + group * GROUP_CODES * bits / 8;
            uint8_t codes[GROUP_CODES];
            if (bits == 8)
                memcpy(codes, bytes, GROUP_CODES);
            else
                for (int i = 0; i < GROUP_CODES / 2; i++)
                    codes[2 * i] = bytes[i] & 15, codes[2 * i + 1] = bytes[i] >> 4;
            uint32_t grid = rows[dim * bits / 32 + group];
            Word scale = {.bits = grid << 16}, bias = {.bits = grid & 0xFFFF0000};
            for (int i = 0; i < GROUP_CODES; i++) out[i] = scale.number * codes[i] + bias.number;
        }
}
