// Reads a matrix, dense (BITS is 0) or affine, in pieces of 32 neighbouring weights. At any width a piece is a
// whole number of words and has one scale. Pieces are numbered through the rows, and through a bank's experts.
// K, the length of a row, is for the overloads in `fp4.h`.

#define PIECE 32

struct Octet {
  float4 low;
  float4 high;
};

// Eight neighbours, from an address that is a multiple of 16 bytes.
METAL_FUNC Octet load8(const device float* from) {
  const device float4* quads = reinterpret_cast<const device float4*>(from);
  Octet result = {quads[0], quads[1]};
  return result;
}

METAL_FUNC float4 from_halves(uint first, uint second) {
  const half2 a = as_type<half2>(first);
  const half2 b = as_type<half2>(second);
  return float4(float(a.x), float(a.y), float(b.x), float(b.y));
}

METAL_FUNC Octet load8(const device float16_t* from) {
  const uint4 words = *reinterpret_cast<const device uint4*>(from);
  Octet result = {from_halves(words.x, words.y), from_halves(words.z, words.w)};
  return result;
}

METAL_FUNC float4 from_bfloats(uint first, uint second) {
  return float4(
      as_type<float>(first << 16),
      as_type<float>(first & 0xffff0000u),
      as_type<float>(second << 16),
      as_type<float>(second & 0xffff0000u));
}

METAL_FUNC Octet load8(const device bfloat16_t* from) {
  const uint4 words = *reinterpret_cast<const device uint4*>(from);
  Octet result = {from_bfloats(words.x, words.y), from_bfloats(words.z, words.w)};
  return result;
}

// A weight is scale * code + base.
template <typename W, int BITS>
struct Piece {
  uint words[BITS];
  float scale;
  float base;
};

template <typename W>
struct Piece<W, 0> {
  const device W* values;
  float scale;
  float base;
};

template <int GROUP, int K, int BITS, typename S>
METAL_FUNC void fetch_piece(
    thread Piece<uint, BITS>& piece,
    const device uint* weight,
    const device S* scales,
    const device S* biases,
    uint index) {
  if (BITS % 4 == 0) {
    UNROLL for (int i = 0; i < BITS / 4; i++) {
      const uint4 words = reinterpret_cast<const device uint4*>(weight)[index * (BITS / 4) + i];
      UNROLL for (int j = 0; j < 4; j++) {
        piece.words[4 * i + j] = words[j];
      }
    }
  } else {
    UNROLL for (int i = 0; i < BITS; i++) {
      piece.words[i] = weight[index * BITS + i];
    }
  }
  piece.scale = static_cast<float>(scales[index / (GROUP / PIECE)]);
  piece.base = static_cast<float>(biases[index / (GROUP / PIECE)]);
}

template <int GROUP, int K, typename W>
METAL_FUNC void fetch_piece(
    thread Piece<W, 0>& piece, const device W* weight, const device W*, const device W*, uint index) {
  piece.values = weight + size_t(index) * PIECE;
  piece.scale = 1.0f;
  piece.base = 0.0f;
}

// Shifts and conversions from integers are slow on Apple's GPUs, while a half is read as a float at no cost.
// So a 4-bit code is left where it lies, and given the exponent that makes it the half 1024 + code or 64 + code.
template <int BITS>
METAL_FUNC float4 code_lift() {
  return BITS == 4 ? float4(1024.0f, 64.0f, 1024.0f, 64.0f) : float4(0.0f);
}

// Codes 8 * octet to 8 * octet + 7 of the piece, each plus its `code_lift`.
template <int BITS>
METAL_FUNC Octet lifted_codes(const thread Piece<uint, BITS>& piece, int octet) {
  float codes[8];
  UNROLL for (int i = 0; i < 8; i++) {
    if (BITS == 4) {
      const uint word = piece.words[octet] >> (4 * (i & 2));
      const uint lifted = i % 2 == 0 ? (word & 0x000f000fu) | 0x64006400u : (word & 0x00f000f0u) | 0x54005400u;
      const half2 pair = as_type<half2>(lifted);
      codes[i] = i < 4 ? float(pair.x) : float(pair.y);
    } else {
      const int first = (8 * octet + i) * BITS;
      uint code = piece.words[first / 32] >> (first % 32);
      if (first % 32 + BITS > 32) {
        code |= piece.words[(first + BITS - 1) / 32] << ((32 - first % 32) % 32);
      }
      codes[i] = float(code & ((1u << BITS) - 1u));
    }
  }
  Octet result = {float4(codes[0], codes[1], codes[2], codes[3]), float4(codes[4], codes[5], codes[6], codes[7])};
  return result;
}

template <int BITS, typename W>
METAL_FUNC Octet lifted_codes(const thread Piece<W, 0>& piece, int octet) {
  return load8(piece.values + 8 * octet);
}

// Beside 16-bit activations, the lift comes off once per sum, which costs some of a float's spare bits.
// Beside float activations it comes off each code, which is exact.
template <typename T, int BITS>
METAL_FUNC float4 late_lift() {
  return sizeof(T) == 2 ? code_lift<BITS>() : float4(0.0f);
}

template <typename T, int BITS, typename W>
METAL_FUNC Octet late_lifted_codes(const thread Piece<W, BITS>& piece, int octet) {
  Octet codes = lifted_codes<BITS>(piece, octet);
  if (BITS == 4 && sizeof(T) != 2) {
    codes.low -= code_lift<BITS>();
    codes.high -= code_lift<BITS>();
  }
  return codes;
}

template <typename T, int BITS, typename W>
METAL_FUNC Octet piece_weights(const thread Piece<W, BITS>& piece, int octet) {
  const Octet codes = late_lifted_codes<T, BITS>(piece, octet);
  const float4 scale = float4(piece.scale);
  const float4 base = float4(piece.base) - scale * late_lift<T, BITS>();
  Octet result = {metal::fma(codes.low, scale, base), metal::fma(codes.high, scale, base)};
  return result;
}

// The products of 32 activations with four pieces. All four are asked for before any is used.
template <int BITS, int GROUP, int K, typename W, typename S, typename T>
METAL_FUNC float4 piece_products(
    const device W* weight, const device S* scales, const device S* biases, uint4 indices, const device T* x) {
  Piece<W, BITS> pieces[4];
  float sums[4];
  UNROLL for (int i = 0; i < 4; i++) {
    fetch_piece<GROUP, K>(pieces[i], weight, scales, biases, indices[i]);
    sums[i] = 0.0f;
  }
  float4 totals = float4(0.0f);
  UNROLL for (int octet = 0; octet < 4; octet++) {
    const Octet values = load8(x + 8 * octet);
    totals += values.low + values.high;
    UNROLL for (int i = 0; i < 4; i++) {
      const Octet codes = late_lifted_codes<T, BITS>(pieces[i], octet);
      sums[i] = dot_onto(dot_onto(sums[i], codes.low, values.low), codes.high, values.high);
    }
  }
  const float total = (totals.x + totals.y) + (totals.z + totals.w);
  const float surplus = dot_onto(0.0f, totals, late_lift<T, BITS>());
  UNROLL for (int i = 0; i < 4; i++) {
    sums[i] = metal::fma(pieces[i].scale, sums[i] - surplus, pieces[i].base * total);
  }
  return float4(sums[0], sums[1], sums[2], sums[3]);
}
