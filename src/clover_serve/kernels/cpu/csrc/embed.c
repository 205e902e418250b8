// The embedding: rows of a matrix, dequantized.
#include "fp4.h"

static void dequantize_row(float *row, const Matrix *m, long index) {
    const uint8_t *bytes = m->weight + index * (m->in / 8 * m->bits);
    for (int first = 0; first < m->in; first += m->group) {
        long group = (index * m->in + first) / m->group;
        float scale = load_one(m->scales, m->type, group), bias = load_one(m->biases, m->type, group);
        for (int column = first; column < first + m->group; column++) {
            int byte = column * m->bits / 8, shift = column * m->bits % 8;
            int pair = bytes[byte] | (shift + m->bits > 8 ? bytes[byte + 1] << 8 : 0);
            row[column] = scale * (pair >> shift & ((1 << m->bits) - 1)) + bias;
        }
    }
}

EXPORT int embed(void *out, int type, const int *ids, int rows, const Matrix *table) {
    long width = table->in;
    vfloat row[CEIL_DIV(width, LANES)];
    for (int i = 0; i < rows; i++) {
        if (ids[i] < 0 || ids[i] >= table->out) return DECLINED;
        if (table->row_scales)
            dequantize_fp4_row((float *)row, table, ids[i]);
        else if (table->bits)
            dequantize_row((float *)row, table, ids[i]);
        else
            load_row(row, table->weight, table->type, ids[i] * width, width);
        store_row(out, type, i * width, width, row);
    }
    return DONE;
}
