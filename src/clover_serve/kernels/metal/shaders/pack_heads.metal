// A simdgroup per head of a row. Grid: (heads / simdgroups, rows).
// queries [HEADS, rows, DIM] -> spread, the same shape; fresh [2, KV_HEADS, rows, DIM] -> words, packed
//
// A lane holds eight neighbours, so a team holds a group. Lanes that a small head leaves over repeat the others.
constexpr int USED_LANES = DIM / 8;
constexpr float TOP = float((1 << BITS) - 1);
const int lane = thread_index_in_simdgroup;
const int head = thread_position_in_grid.x / LANES;
const int row = threadgroup_position_in_grid.y;
const int rows = threadgroups_per_grid.y;
const int column = lane % USED_LANES * 8;

if (head < HEADS + 2 * KV_HEADS) {
  const int slot = (head < HEADS ? head : head - HEADS) * rows + row;
  const device T* from = (head < HEADS ? queries : fresh) + slot * DIM + column;
  float x[8];
  UNROLL for (int i = 0; i < 8; i++) {
    x[i] = static_cast<float>(from[i]);
  }

  // The Hadamard transform of a query or a key: three rounds within a lane, and the rest between lanes.
  if (head < HEADS + KV_HEADS) {
    UNROLL for (int stage = 0; stage < 3; stage++) {
      UNROLL for (int i = 0; i < 8; i++) {
        const int partner = i ^ (1 << stage);
        if (i < partner) {
          const float sum = x[i] + x[partner];
          x[partner] = x[i] - x[partner];
          x[i] = sum;
        }
      }
    }
    UNROLL for (int i = 0; i < 8; i++) {
      UNROLL for (int reach = 1; reach < USED_LANES; reach *= 2) {
        const float other = simd_shuffle_xor(x[i], ushort(reach));
        x[i] = (lane & reach) == 0 ? x[i] + other : other - x[i];
      }
      x[i] *= metal::precise::rsqrt(float(DIM));
    }
  }

  if (head < HEADS) {
    if (lane < USED_LANES) {
      UNROLL for (int i = 0; i < 8; i++) {
        spread[slot * DIM + column + i] = static_cast<T>(x[i]);
      }
    }
  } else {
    float least = 0.0f;
    float most = x[0];
    UNROLL for (int i = 0; i < 8; i++) {
      least = metal::min(least, x[i]);
      most = metal::max(most, x[i]);
    }
    UNROLL for (int reach = 1; reach < TEAM; reach *= 2) {
      least = metal::min(least, simd_shuffle_xor(least, ushort(reach)));
      most = metal::max(most, simd_shuffle_xor(most, ushort(reach)));
    }
    const float base = as_type<float>(outwards(least));
    const float scale = as_type<float>(outwards((most - base) * (1.0f / TOP)));
    const float divisor = scale > 0.0f ? scale : 1.0f;

    device uint* to = words + slot * row_width<DIM, BITS>();
    if (lane < USED_LANES) {
      UNROLL for (int w = 0; w < BITS / 4; w++) {
        uint word = 0;
        UNROLL for (int i = 0; i < 32 / BITS; i++) {
          word |= uint(metal::min(metal::rint((x[w * 4 + i] - base) / divisor), TOP)) << (i * BITS);
        }
        to[column * BITS / 32 + w] = word;
      }
      if (lane % TEAM == 0) {
        to[DIM * BITS / 32 + lane / TEAM] = as_type<uint>(base) | (as_type<uint>(scale) >> 16);
      }
    }
  }
}
