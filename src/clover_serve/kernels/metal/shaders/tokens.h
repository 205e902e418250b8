// What the kernels that choose tokens share. Penalties and noise are those of reference/sampling.py.

// A row of logits is cut into slices that one simdgroup reads at once. A first launch finds each slice's peak.
// A second, with a threadgroup per row, keeps all the peaks in registers and reads only slices that can matter.
#define SLICE 128
#define PER_LANE (SLICE / LANES)
#define SIMDS 8
#define PEAKS_PER_THREAD 8
#define NO_INDEX 0x7FFFFFFF

struct Scored {
  float score;
  int index;
};

inline Scored scored(float score, int index) {
  Scored made;
  made.score = score;
  made.index = index;
  return made;
}

// Ties go to the lower index.
inline bool beats(Scored a, Scored b) {
  return a.score > b.score || (a.score == b.score && a.index < b.index);
}

inline Scored better(Scored a, Scored b) {
  const bool second = beats(b, a);
  return scored(second ? b.score : a.score, second ? b.index : a.index);
}

inline Scored best_of_lanes(Scored own) {
  const float best = simd_max(own.score);
  return scored(best, simd_min(own.score == best ? own.index : NO_INDEX));
}

// Past the row's end, and in place of NaN, this is -inf. So logits are ordered, and every search ends.
template <typename T>
inline float logit_at(const device T* row, int column, int width) {
  const float logit = static_cast<float>(row[metal::min(column, width - 1)]);
  return column < width && logit > -INFINITY ? logit : -INFINITY;
}

// Likely tokens tend to have low ids, so neighbouring slices go to different simdgroups.
inline int held_slice(int i, int simd, int lane) {
  return (i * LANES + lane) * SIMDS + simd;
}

inline float penalized(float logit, int count, float presence, float frequency, float repetition) {
  if (count <= 0) {
    return logit;
  }
  const float lowered = logit - frequency * float(count) - presence;
  return lowered < 0.0f ? lowered * repetition : lowered / repetition;
}

inline uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

inline uint noise_key(uint seed0, uint seed1, int place) {
  return scramble(seed0 + scramble(uint(place) ^ seed1));
}

// The largest noise comes from numbers next to 1, where the fast logarithm has no correct digit.
inline float gumbel(uint key, int token) {
  const uint bits = scramble(key ^ scramble(uint(token)));
  const float unit = (float(bits >> 9) + 0.5f) * (1.0f / 8388608.0f);
  return -metal::precise::log(-metal::precise::log(unit));
}
