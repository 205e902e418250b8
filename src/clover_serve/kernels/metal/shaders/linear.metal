// x [up to ROWS, K] -> out [rows, WIDTH], unpacking each weight once. Grid: (outputs).
// A team of eight lanes makes OUTPUTS outputs of every row. A simdgroup's teams read the same x at the same time.
constexpr int SOURCES = (1 + GATED) * OUTPUTS;  // rows of the matrix: if it is gated, the gate's and then up's
const uint member = thread_position_in_grid.x % TEAM;
const uint column = OUTPUTS * (thread_position_in_grid.x / TEAM);
const uint count = uint(x_shape[0]);

float sums[ROWS][SOURCES];
UNROLL for (int row = 0; row < ROWS; row++) {
  UNROLL for (int i = 0; i < SOURCES; i++) {
    sums[row][i] = 0.0f;
  }
}
for (uint piece = member; piece < uint(K / PIECE); piece += TEAM) {
  Piece<W, BITS> pieces[SOURCES];
  UNROLL for (int i = 0; i < SOURCES; i++) {
    const uint source = column + i % OUTPUTS + (i / OUTPUTS) * WIDTH;
    fetch_piece<GROUP, K>(pieces[i], weight, scales, biases, source * (K / PIECE) + piece);
  }
  UNROLL for (int octet = 0; octet < 4; octet++) {
    Octet unpacked[SOURCES];
    UNROLL for (int i = 0; i < SOURCES; i++) {
      unpacked[i] = piece_weights<T, BITS>(pieces[i], octet);
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      const Octet values = load8(x + metal::min(uint(row), count - 1) * K + piece * PIECE + 8 * octet);
      UNROLL for (int i = 0; i < SOURCES; i++) {
        sums[row][i] = dot_onto(dot_onto(sums[row][i], unpacked[i].low, values.low), unpacked[i].high, values.high);
      }
    }
  }
}
UNROLL for (int row = 0; row < ROWS; row++) {
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    float value = team_sum(sums[row][i]);
    if (GATED) {
      value = silu(value) * team_sum(sums[row][SOURCES - OUTPUTS + i]);
    }
    if (member == 0 && uint(row) < count) {
      out[row * WIDTH + column + i] = static_cast<T>(value);
    }
  }
}
