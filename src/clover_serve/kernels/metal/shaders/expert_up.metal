// x [rows, K] -> hidden [rows * SLOTS, WIDTH]. A simdgroup makes two outputs of one slot. Grid: (slots, outputs),
// so that slots that chose the same expert read the same weights at about the same time, and share the cache.
constexpr uint PIECES = K / PIECE;
const uint slot = threadgroup_position_in_grid.x;
const uint column = 2 * (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup);
const uint gate = uint(ids[slot]) * 2 * WIDTH + column;
const uint4 starts = uint4(gate, gate + 1, gate + WIDTH, gate + WIDTH + 1) * PIECES;

float4 sums = float4(0.0f);
if (shares[slot] != 0.0f) {
  for (uint piece = thread_index_in_simdgroup; piece < PIECES; piece += LANES) {
    sums += piece_products<BITS, GROUP, K>(
        weight, scales, biases, starts + piece, x + (slot / SLOTS) * K + piece * PIECE);
  }
  sums = simd_sum(sums);
}
if (thread_index_in_simdgroup == 0) {
  hidden[slot * WIDTH + column] = static_cast<T>(silu(sums.x) * sums.z);
  hidden[slot * WIDTH + column + 1] = static_cast<T>(silu(sums.y) * sums.w);
}
