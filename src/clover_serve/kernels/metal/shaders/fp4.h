// What `matrix.h` does, for NVFP4 (GROUP is 16) and MXFP4 (GROUP is 32). W is uint8_t, the type of their scales,
// and the rows' scales come in the place of the biases. Only kernels that meet such a matrix instantiate any of it.

// A weight is scale * code, with one scale for each 16.
template <int BITS>
struct Piece<uint8_t, BITS> {
  uint words[BITS];
  float scales[2];
};

// A small float becomes a half by moving its bits, and is then too small by a power of two: 2^14 for a code
// and 2^8 for an E4M3 scale. The piece's scales make up for both.
template <int GROUP, int K, int BITS>
METAL_FUNC void fetch_piece(
    thread Piece<uint8_t, BITS>& piece,
    const device uint* weight,
    const device uint8_t* scales,
    const device float* row_scales,
    uint index) {
  const uint4 words = reinterpret_cast<const device uint4*>(weight)[index];
  UNROLL for (int i = 0; i < 4; i++) {
    piece.words[i] = words[i];
  }
  const float row_scale = 16384.0f * row_scales[index / (K / PIECE)];
  if (GROUP == PIECE) {
    piece.scales[0] = as_type<float>(uint(scales[index]) << 23) * row_scale;
    piece.scales[1] = piece.scales[0];
  } else {
    const uint both = uint(scales[2 * index]) | (uint(scales[2 * index + 1]) << 16);
    const half2 pair = as_type<half2>(((both & 0x007f007fu) << 7) | ((both & 0x00800080u) << 8));
    piece.scales[0] = float(pair.x) * (256.0f * row_scale);
    piece.scales[1] = float(pair.y) * (256.0f * row_scale);
  }
}

// Codes 8 * octet to 8 * octet + 7. Each is first made the upper byte of its half, four at a time.
template <int BITS>
METAL_FUNC Octet fp4_codes(const thread Piece<uint8_t, BITS>& piece, int octet) {
  const uint word = piece.words[octet];
  const uint even = ((word & 0x07070707u) << 1) | ((word & 0x08080808u) << 4);
  const uint odd = ((word & 0x70707070u) >> 3) | (word & 0x80808080u);
  const float4 first = from_halves((even << 8) & 0xff00ff00u, (odd << 8) & 0xff00ff00u);  // codes 0, 4, 1, 5
  const float4 second = from_halves(even & 0xff00ff00u, odd & 0xff00ff00u);               // codes 2, 6, 3, 7
  Octet result = {float4(first.x, first.z, second.x, second.z), float4(first.y, first.w, second.y, second.w)};
  return result;
}

template <typename T, int BITS>
METAL_FUNC Octet piece_weights(const thread Piece<uint8_t, BITS>& piece, int octet) {
  const Octet codes = fp4_codes<BITS>(piece, octet);
  Octet result = {codes.low * piece.scales[octet / 2], codes.high * piece.scales[octet / 2]};
  return result;
}

template <int BITS, int GROUP, int K, typename T>
METAL_FUNC float4 piece_products(
    const device uint* weight,
    const device uint8_t* scales,
    const device float* row_scales,
    uint4 indices,
    const device T* x) {
  Piece<uint8_t, BITS> pieces[4];
  float sums[4];
  UNROLL for (int i = 0; i < 4; i++) {
    fetch_piece<GROUP, K>(pieces[i], weight, scales, row_scales, indices[i]);
    sums[i] = 0.0f;
  }
  UNROLL for (int octet = 0; octet < 4; octet++) {
    const Octet values = load8(x + 8 * octet);
    UNROLL for (int i = 0; i < 4; i++) {
      const Octet codes = fp4_codes<BITS>(pieces[i], octet);
      const float sum = dot_onto(dot_onto(0.0f, codes.low, values.low), codes.high, values.high);
      sums[i] = metal::fma(pieces[i].scales[octet / 2], sum, sums[i]);
    }
  }
  return float4(sums[0], sums[1], sums[2], sums[3]);
}
