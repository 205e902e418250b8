// attended [HEADS, rows, DIM] -> joined [rows, HEADS * DIM], gated.
// A thread takes four neighbours. Grid: (a row's threadgroups, rows).
const int at = thread_position_in_grid.x * 4;
const int row = threadgroup_position_in_grid.y;
const int rows = threadgroups_per_grid.y;
const int head = at / DIM;

if (head < HEADS) {
  float4 value = load4(attended + (head * rows + row) * DIM + at % DIM);
  if (GATED) {
    const float4 gate = load4(gates + row * gates_shape[1] + (2 * head + 1) * DIM + at % DIM);
    value *= float4(logistic(gate.x), logistic(gate.y), logistic(gate.z), logistic(gate.w));
  }
  store4(joined + row * HEADS * DIM + at, value);
}
