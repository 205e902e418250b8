// x [up to ROWS, K] -> out [rows, WIDTH], unpacking each weight once. Grid: (outputs).
// A team of eight lanes makes two outputs of every row. A simdgroup's teams read the same x at the same time.
const uint member = thread_position_in_grid.x % TEAM;
const uint column = 2 * (thread_position_in_grid.x / TEAM);
const uint count = uint(x_shape[0]);

float sums[ROWS][4];  // two of the gate, then two of up
UNROLL for (int row = 0; row < ROWS; row++) {
  UNROLL for (int i = 0; i < 4; i++) {
    sums[row][i] = 0.0f;
  }
}
for (uint piece = member; piece < uint(K / PIECE); piece += TEAM) {
  Piece<W, BITS> pieces[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const uint source = column + i % 2 + (i / 2) * WIDTH;
    fetch_piece<GROUP, K>(pieces[i], weight, scales, biases, source * (K / PIECE) + piece);
  }
  UNROLL for (int octet = 0; octet < 4; octet++) {
    Octet unpacked[4];
    UNROLL for (int i = 0; i < 4; i++) {
      unpacked[i] = piece_weights<T, BITS>(pieces[i], octet);
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      const Octet values = load8(x + metal::min(uint(row), count - 1) * K + piece * PIECE + 8 * octet);
      UNROLL for (int i = 0; i < 4; i++) {
        sums[row][i] = dot_onto(dot_onto(sums[row][i], unpacked[i].low, values.low), unpacked[i].high, values.high);
      }
    }
  }
}
UNROLL for (int row = 0; row < ROWS; row++) {
  const float4 sum = team_sum(float4(sums[row][0], sums[row][1], sums[row][2], sums[row][3]));
  if (member == 0 && uint(row) < count) {
    out[row * WIDTH + column] = static_cast<T>(silu(sum.x) * sum.z);
    out[row * WIDTH + column + 1] = static_cast<T>(silu(sum.y) * sum.w);
  }
}
