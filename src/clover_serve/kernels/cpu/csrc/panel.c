// The product of unpacked float columns, which every format of weights ends in for float inputs.
#include "panel.h"

INLINE void add_floats(
    int held, const Pair *columns, int depth, const void *const *inputs, int offset, Pair *sums
) {
    Pair total[MOST_HELD];
    const float *x[MOST_HELD];
    EACH_SUM total[i][side] = sums[i][side], x[i] = (const float *)inputs[i] + offset;
    _Pragma("GCC unroll 4") for (long d = 0; d < depth; d++)
        EACH_SUM total[i][side] = mul_add(columns[d][side], splat(x[i][d]), total[i][side]);
    EACH_SUM sums[i][side] = total[i][side];
}

void accumulate_floats(
    const Pair *columns, int depth, const void *const *inputs, int offset, int count, Pair *sums
) {
    int i = 0;
    for (; count - i == MOST_HELD || count - i >= MOST_HELD + 4; i += MOST_HELD)  // floats leave room for more sums
        add_floats(MOST_HELD, columns, depth, inputs + i, offset, sums + i);
    for (int held; i < count; i += held) {
        held = next_held(count - i);
        WITH_CONSTANT(held, add_floats, columns, depth, inputs + i, offset, sums + i)
    }
}
