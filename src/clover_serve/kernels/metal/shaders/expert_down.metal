// hidden [rows * SLOTS, K] -> out [rows, WIDTH]. A simdgroup makes four outputs of one row. Grid: (rows, outputs).
// The lanes walk the row's slots as if they were one long vector, so one reduction also makes the weighted sum.
constexpr uint PIECES = K / PIECE;
const uint row = threadgroup_position_in_grid.x;
const uint column = 4 * (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup);

float4 sums = float4(0.0f);
for (uint piece = thread_index_in_simdgroup; piece < SLOTS * PIECES; piece += LANES) {
  const uint slot = row * SLOTS + piece / PIECES;
  const uint index = (uint(ids[slot]) * WIDTH + column) * PIECES + piece % PIECES;
  const float share = shares[slot];
  if (share != 0.0f) {
    const uint4 indices = uint4(index, index + PIECES, index + 2 * PIECES, index + 3 * PIECES);
    sums += share * piece_products<BITS, GROUP, K>(
        weight, scales, biases, indices, hidden + row * SLOTS * K + piece * PIECE);
  }
}
sums = simd_sum(sums);
if (thread_index_in_simdgroup == 0) {
  store4(out + row * WIDTH + column, sums);
}
