// Interleaving a matrix in place: each panel is transposed once, at load, and never again.
#include <sys/mman.h>

#include "panel.h"
#include "pool.h"

#define ITEM_PANELS 64
#define HUGE_PAGE (2L << 20)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25  // since Linux 6.1
#endif

typedef struct {
    uint8_t *data;
    long stride, panels;
} Array;

static void interleave_panels(const void *job, int item, int next) {
    Array a = *(const Array *)job;
    long words = a.stride / 4, bytes = LANES * a.stride;
    vword rows[words + 4];  // the spare vectors keep the last read inside
    for (long panel = item * ITEM_PANELS; panel < MIN((item + 1L) * ITEM_PANELS, a.panels); panel++) {
        uint8_t *data = a.data + panel * bytes;
        memcpy(rows, data, bytes);
        for (long word = 0; word < words; word += 4) {
            vword columns[4];
            load_columns(columns, (const uint8_t *)rows + 4 * word, a.stride);
            UNROLL for (int i = 0; i < 4; i++)
                if (word + i < words) memcpy(data + (word + i) * sizeof(vword), &columns[i], sizeof(vword));
        }
    }
}

// Rewrites `count` of its experts, from `first` on. Declines a matrix that is not whole tiles, or whose rows of
// scales are not whole words.
EXPORT int interleave(Matrix *m, int first, int count) {
    long panels = (long)count * m->out / LANES;
    long scale_stride = m->in / m->group * (m->row_scales ? 1 : size_of(m->type));
    if (m->out % TILE || scale_stride % 4) return DECLINED;
    Array arrays[] = {
        {(uint8_t *)m->weight, m->in / 8 * m->bits, panels},
        {(uint8_t *)m->scales, scale_stride, panels},
        {(uint8_t *)m->biases, scale_stride, panels},
    };
    for (int i = 0; i < (m->biases ? 3 : 2); i++) {
        arrays[i].data += arrays[i].stride * m->out * first;
        share_work(interleave_panels, &arrays[i], CEIL_DIV(panels, ITEM_PANELS));
    }
    m->panel_rows = LANES;
    return DONE;
}

// Moves memory to huge pages, whole ones, with whatever lies beside it. The contents stay, and it need not be valid.
// Streaming from small pages spends much of its time on finding them. If the system refuses, that is all it costs.
EXPORT void use_huge_pages(uintptr_t start, uintptr_t end) {
#ifdef __linux__
    for (uintptr_t page = start & -HUGE_PAGE; page < end; page += HUGE_PAGE)
        madvise((void *)page, HUGE_PAGE, MADV_COLLAPSE);
#endif
}
