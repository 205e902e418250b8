// One simdgroup norms a head, turns its first PAIRS * 2 numbers by `place`, and writes it.
// `Periods` is a pointer whose address space depends on the array's size.
template <int DIM, int PAIRS, typename T, typename Periods>
inline void norm_and_rotate(
    const device T* from,
    device T* to,
    const device float* weight,
    Periods periods,
    int place,
    float eps,
    int lane) {
  float squares = 0.0f;
  for (int j = lane; j < DIM; j += LANES) {
    const float x = static_cast<float>(from[j]);
    squares += x * x;
  }
  const float scale = metal::precise::rsqrt(simd_sum(squares) / float(DIM) + eps);

  for (int j = lane; j < PAIRS; j += LANES) {
    const float a = static_cast<float>(from[j]) * scale * weight[j];
    const float b = static_cast<float>(from[j + PAIRS]) * scale * weight[j + PAIRS];
    // An angle can be as large as the position, where the fast functions lose digits.
    const float angle = float(place) * (1.0f / periods[j]);
    const float cosine = metal::precise::cos(angle);
    const float sine = metal::precise::sin(angle);
    to[j] = static_cast<T>(a * cosine - b * sine);
    to[j + PAIRS] = static_cast<T>(a * sine + b * cosine);
  }
  for (int j = 2 * PAIRS + lane; j < DIM; j += LANES) {
    to[j] = static_cast<T>(static_cast<float>(from[j]) * scale * weight[j]);
  }
}

template <int DIM, typename T>
inline void copy_head(const device T* from, device T* to, int lane) {
  for (int j = lane; j < DIM; j += LANES) {
    to[j] = from[j];
  }
}
