// Goes before every kernel. Kernels compute in float and cast at the store: nothing converts to bfloat by itself.

// An array stays in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")

#define LANES 32

inline float logistic(float x) {
  return 1.0f / (1.0f + metal::exp(-x));
}

inline float silu(float x) {
  return x * logistic(x);
}

inline float4 silu4(float4 x) {
  return float4(silu(x.x), silu(x.y), silu(x.z), silu(x.w));
}

// The value that x has once it is stored as a T.
template <typename T>
inline float rounded(float x) {
  return static_cast<float>(static_cast<T>(x));
}

// Four neighbours, at any alignment. The compiler joins the accesses into one.
template <typename T>
inline float4 load4(const device T* from) {
  return float4(
      static_cast<float>(from[0]),
      static_cast<float>(from[1]),
      static_cast<float>(from[2]),
      static_cast<float>(from[3]));
}

template <typename T>
inline void store4(device T* to, float4 value) {
  to[0] = static_cast<T>(value.x);
  to[1] = static_cast<T>(value.y);
  to[2] = static_cast<T>(value.z);
  to[3] = static_cast<T>(value.w);
}

// sum + a . b, as four fused operations.
inline float dot_onto(float sum, float4 a, float4 b) {
  return metal::fma(a.w, b.w, metal::fma(a.z, b.z, metal::fma(a.y, b.y, metal::fma(a.x, b.x, sum))));
}

// Neighbouring lanes that share a sum. It takes them three exchanges, where a whole simdgroup takes five.
#define TEAM 8

template <typename Floats>
inline Floats team_sum(Floats x) {
  UNROLL for (int reach = 1; reach < TEAM; reach *= 2) {
    x += simd_shuffle_xor(x, ushort(reach));
  }
  return x;
}
