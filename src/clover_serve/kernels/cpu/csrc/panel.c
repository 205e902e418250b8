// The product of unpacked float columns, which every format of weights ends in for float inputs.
#include "panel.h"

INLINE void add_floats(
    int held, const Pair *columns, int depth, const void *const *inputs, int offset, Pair *sums
) {
    Pair total[MOST_HELD];
    EACH_SUM total[i][side] = sums[i][side];
    for (long d = 0; d < depth; d++)
        EACH_SUM {
            float x = ((const float *)inputs[i] + offset)[d];
            total[i][side] = mul_add(columns[d][side], splat(x), total[i][side]);
        }
    EACH_SUM sums[i][side] = total[i][side];
}

void accumulate_floats(
    const Pair *columns, int depth, const void *const *inputs, int offset, int count, Pair *sums
) {
    for (int i = 0, held; i < count; i += held) {
        held = next_held(count - i);
        WITH_CONSTANT(held, add_floats, columns, depth, inputs + i, offset, sums + i)
    }
}
