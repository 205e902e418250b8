// Operations that treat every row alike: conversions, norms and DFlash2's convolutions.
#include "pool.h"
#include "simd.h"

void load_row(vfloat *row, const void *array, int type, long index, long count) {
    for (long i = 0; i < count; i += LANES) row[i / LANES] = load(array, type, index + i, count - i);
}

void store_row(void *array, int type, long index, long count, const vfloat *row) {
    for (long i = 0; i < count; i += LANES) store(array, type, index + i, count - i, row[i / LANES]);
}

float load_one(const void *array, int type, long index) {
    if (type == FLOAT32) return ((const float *)array)[index];
    return widen((vword){((const uint16_t *)array)[index]}, type)[0];
}

float dot(const vfloat *a, const vfloat *b, long count) {
    vfloat sum = {0};
    for (long i = 0; i * LANES < count; i++) sum = mul_add(a[i], b[i], sum);
    return lane_sum(sum);
}

void rms_norm(vfloat *row, long count, const float *weight, float eps) {
    float scale = 1 / sqrtf(dot(row, row, count) / count + eps);
    for (long i = 0; i < count; i += LANES)
        row[i / LANES] = row[i / LANES] * scale * load(weight, FLOAT32, i, count - i);
}

typedef struct {
    void *sum, *normed;
    const void *x, *update;
    const float *weight;
    int sum_type, type, rows, width;
    float eps;
} Norm;

#define NORMED_ROWS 16

static void norm_rows(const void *job, int item, int next) {
    Norm n = *(const Norm *)job;
    vfloat row[CEIL_DIV(n.width, LANES)];
    for (long index = item * NORMED_ROWS; index < MIN((item + 1) * NORMED_ROWS, n.rows); index++) {
        long start = index * n.width;
        load_row(row, n.x, n.sum_type, start, n.width);
        if (n.update) {
            for (int i = 0; i < n.width; i += LANES)
                row[i / LANES] =
                    round_to(row[i / LANES] + load(n.update, n.type, start + i, n.width - i), n.sum_type);
            store_row(n.sum, n.sum_type, start, n.width, row);
        }
        rms_norm(row, n.width, n.weight, n.eps);
        store_row(n.normed, n.type, start, n.width, row);
    }
}

// `x` and `sum` have `sum_type`. Without an `update`, `sum` is not written. `sum` may be `update` itself.
EXPORT int add_norm(
    void *sum, void *normed, const void *x, int sum_type, const void *update, int type, int rows, int width,
    const float *weight, float eps
) {
    Norm job = {sum, normed, x, update, weight, sum_type, type, rows, width, eps};
    share_work(norm_rows, &job, CEIL_DIV(rows, NORMED_ROWS));
    return DONE;
}

// `base` is [tap, width] and `adjust` is [rows, tap, groups].
static void two_taps(
    void *out, const void *z, int type, int rows, int width, const float *base, const float *adjust,
    int groups
) {
    vfloat kernel[CEIL_DIV(width, LANES)], sum[CEIL_DIV(width, LANES)];
    int size = width / groups;
    for (long row = 0; row < rows; row++) {
        memset(sum, 0, sizeof sum);
        for (int tap = 0; tap < 2 && tap <= row; tap++) {
            load_row(kernel, base, FLOAT32, tap * width, width);
            for (int group = 0; group < groups; group++)
                for (int i = group * size; i < (group + 1) * size; i++)
                    ((float *)kernel)[i] += adjust[(2 * row + tap) * groups + group];
            for (int i = 0; i < width; i += LANES)
                sum[i / LANES] += kernel[i / LANES] * load(z, type, (row - tap) * width + i, width - i);
        }
        store_row(out, type, row * width, width, sum);
    }
}

// `projected` is u times the projection: [rows, side, tap, groups], in u's type.
EXPORT int conv_in(
    void *out, float *later, const void *u, const void *projected, int type, int rows, int width,
    const float *base, int groups
) {
    // `later` holds the input side's adjustments until they have been used.
    for (int side = 0; side < 2; side++) {
        for (long row = 0; row < rows; row++)
            for (int i = 0; i < 2 * groups; i++)
                later[row * 2 * groups + i] = load_one(projected, type, (2 * row + side) * 2 * groups + i);
        if (side == 0) two_taps(out, u, type, rows, width, base, later, groups);
    }
    return DONE;
}

EXPORT int conv_out_norm(
    void *sum, void *normed, const void *x, const void *update, int type, int rows, int width,
    const float *adjust, int groups, const float *base, const float *weight, float eps
) {
    two_taps(sum, update, type, rows, width, base + 2 * width, adjust, groups);
    return add_norm(sum, normed, x, type, sum, type, rows, width, weight, eps);
}
