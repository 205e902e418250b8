// Gated DeltaNet's parts. A simdgroup prepares or finishes one row of one head, with four channels in each lane.

// The tape's history and kept rows, followed by the new rows, read as one sequence.
// Step s of the recurrence is row s + HISTORY of it.
template <typename T, int HK, int DK, int HV, int DV, int TAPS>
struct Window {
  enum : int {
    HISTORY = TAPS - 1,
    KEY_HEADS = HK,
    KEY_DIM = DK,
    VALUE_HEADS = HV,
    VALUE_DIM = DV,
    CHANNELS = 2 * HK * DK + HV * DV,
    TAPE_COLUMNS = CHANNELS + 2 * HV,
    COLUMNS = TAPE_COLUMNS + HV * DV
  };
  typedef T Element;

  const device T* tape;
  const device T* projected;
  const device float* conv;
  const device float* conv_right;
  int kept;
  int steps;  // kept and new
};

template <typename Win>
METAL_FUNC const device typename Win::Element* window_row(Win window, int row) {
  const int seam = window.kept + Win::HISTORY;
  return row < seam ? window.tape + row * Win::TAPE_COLUMNS : window.projected + (row - seam) * Win::COLUMNS;
}

// Whether the lane has channels of a head this wide. At the full width no branch is left to hold up the loads.
METAL_FUNC bool in_head(int lane, int width) {
  return width == 4 * LANES || 4 * lane < width;
}

// The convolution and its SiLU, for the `width` channels from `first` on. Lanes past them get zeros.
// RIGHT is the number of later rows that are read too.
template <int RIGHT, typename Win>
METAL_FUNC float4 convolved(Win window, int at, int first, int width, int lane) {
  float4 sum = float4(0.0f);
  if (in_head(lane, width)) {
    const int column = first + 4 * lane;
    UNROLL for (int tap = 0; tap <= Win::HISTORY; tap++) {
      const float4 taps = load4(window.conv + tap * Win::CHANNELS + column);
      sum = metal::fma(taps, load4(window_row(window, at + tap) + column), sum);
    }
    UNROLL for (int tap = 0; tap < RIGHT; tap++) {
      if (at + tap + 1 < window.steps) {
        const float4 taps = load4(window.conv_right + tap * Win::CHANNELS + column);
        sum = metal::fma(taps, load4(window_row(window, at + Win::HISTORY + tap + 1) + column), sum);
      }
    }
  }
  return silu4(sum);
}

METAL_FUNC float4 unit_length(float4 x) {
  return x * metal::precise::rsqrt(simd_sum(dot_onto(0.0f, x, x)) + 1e-6f);
}

// `head` is a value head in all of these. The query is not yet divided by the root of KEY_DIM.
template <int RIGHT, typename Win>
METAL_FUNC float4 query_at(Win window, int at, int head, int lane) {
  const int key_head = head / (Win::VALUE_HEADS / Win::KEY_HEADS);
  return unit_length(convolved<RIGHT>(window, at, key_head * Win::KEY_DIM, Win::KEY_DIM, lane));
}

template <int RIGHT, typename Win>
METAL_FUNC float4 key_at(Win window, int at, int head, int lane) {
  const int key_head = head / (Win::VALUE_HEADS / Win::KEY_HEADS);
  return unit_length(convolved<RIGHT>(window, at, (Win::KEY_HEADS + key_head) * Win::KEY_DIM, Win::KEY_DIM, lane));
}

template <int RIGHT, typename Win>
METAL_FUNC float4 value_at(Win window, int at, int head, int lane) {
  const int first = 2 * Win::KEY_HEADS * Win::KEY_DIM + head * Win::VALUE_DIM;
  return convolved<RIGHT>(window, at, first, Win::VALUE_DIM, lane);
}

// The decay in x, and beta in y.
template <typename Win>
METAL_FUNC float2 gates_at(Win window, int at, int head, float rate, float shift) {
  const device typename Win::Element* row = window_row(window, at + Win::HISTORY) + Win::CHANNELS;
  const float a = static_cast<float>(row[Win::VALUE_HEADS + head]) + shift;
  // The slowest heads live on the small digits of log(1 + e), which the sum would round away.
  const float e = metal::precise::exp(-metal::abs(a));
  const float tail = e < 0.01f ? e * (1.0f - e * (0.5f - e / 3.0f)) : metal::precise::log(1.0f + e);
  return float2(metal::precise::exp(-rate * (metal::max(a, 0.0f) + tail)), logistic(static_cast<float>(row[head])));
}

// Writes a tape of `rows` rows: the window's from `first` on, then zeros. This thread is one of `workers`.
template <typename Win, typename T>
METAL_FUNC void write_tape(Win window, int first, device T* tape, int rows, int worker, int workers) {
  constexpr int QUADS = Win::TAPE_COLUMNS / 4;
  for (int quad = worker; quad < rows * QUADS; quad += workers) {
    const int row = first + quad / QUADS;
    float4 values = float4(0.0f);
    if (row < window.steps + Win::HISTORY) {
      values = load4(window_row(window, row) + 4 * (quad % QUADS));
    }
    store4(tape + 4 * quad, values);
  }
}

// Stores rms(read) * norm * silu(z) for one head. `read` is zero in the lanes past the head.
template <int DV, typename T>
METAL_FUNC void store_gated_norm(
    float4 read, const device T* z, const device float* norm, float eps, device T* out, int lane) {
  const float factor = metal::precise::rsqrt(simd_sum(dot_onto(0.0f, read, read)) / float(DV) + eps);
  if (in_head(lane, DV)) {
    store4(out + 4 * lane, read * factor * load4(norm + 4 * lane) * silu4(load4(z + 4 * lane)));
  }
}
