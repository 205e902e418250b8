// ids [rows] -> out [rows, K]. A thread copies a piece. Grid: (pieces, rows).
const uint index = thread_position_in_grid.x;
const uint row = thread_position_in_grid.y;
if (index >= uint(K / PIECE)) {
  return;
}
// No id, however wrong, reads outside the table.
const uint id = metal::min(uint(ids[row]), uint(weight_shape[0] - 1));
Piece<W, BITS> piece;
fetch_piece<GROUP, K>(piece, weight, scales, biases, id * (K / PIECE) + index);
UNROLL for (int octet = 0; octet < 4; octet++) {
  const Octet values = piece_weights<float, BITS>(piece, octet);
  store4(out + row * K + index * PIECE + 8 * octet, values.low);
  store4(out + row * K + index * PIECE + 8 * octet + 4, values.high);
}
