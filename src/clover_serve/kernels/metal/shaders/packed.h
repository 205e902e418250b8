// Keys and values, as floats or in the packed rows that packed.py describes. Overloads tell the two apart.

#define GROUP_CODES 64

// The elements in a row. With 0 bits, it is not packed.
template <int DIM, int BITS>
inline int row_width() {
  return BITS > 0 ? DIM * BITS / 32 + DIM / GROUP_CODES : DIM;
}

inline float decoded(uint code, uint grid) {
  return as_type<float>(grid << 16) * float(code) + as_type<float>(grid & 0xFFFF0000u);
}

// One number of a row, as a T holds it.
template <int DIM, int BITS, typename T>
inline float row_number(const device T* row, int column) {
  return static_cast<float>(row[column]);
}

template <int DIM, int BITS, typename T>
inline float row_number(const device uint* row, int column) {
  const uint code = (row[column * BITS / 32] >> (column * BITS % 32)) & ((1u << BITS) - 1);
  return rounded<T>(decoded(code, row[DIM * BITS / 32 + column / GROUP_CODES]));
}

// Eight numbers, from a column that is a multiple of 8. `To` points to T, in any address space.
template <int DIM, int BITS, typename T, typename To>
inline void unpack_eight(const device uint* row, int column, To to) {
  const uint grid = row[DIM * BITS / 32 + column / GROUP_CODES];
  UNROLL for (int w = 0; w < BITS / 4; w++) {
    const uint word = row[column * BITS / 32 + w];
    UNROLL for (int i = 0; i < 32 / BITS; i++) {
      to[w * 4 + i] = static_cast<T>(decoded((word >> (i * BITS)) & ((1u << BITS) - 1), grid));
    }
  }
}

// A matrix can only be loaded from memory, so a simdgroup unpacks up to four pieces into a staging buffer of its own.
#define STAGING_SIZE (4 * 64)

// COUNT 8x8 pieces, side by side: eight rows, from `column` on. The whole simdgroup calls this.
template <int DIM, int BITS, int COUNT, typename T>
inline void load_pieces(
    thread simdgroup_matrix<T, 8, 8>* pieces, const device T* rows, int column, threadgroup T* staging, int lane) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    simdgroup_load(pieces[i], rows + column + i * 8, DIM);
  }
}

template <int DIM, int BITS, int COUNT, typename T>
inline void load_pieces(
    thread simdgroup_matrix<T, 8, 8>* pieces, const device uint* rows, int column, threadgroup T* staging, int lane) {
  static_assert(COUNT * 64 <= STAGING_SIZE, "a lane unpacks one row of one piece");
  if (lane < COUNT * 8) {
    unpack_eight<DIM, BITS, T>(rows + lane % 8 * row_width<DIM, BITS>(), column + lane / 8 * 8, staging + lane * 8);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int i = 0; i < COUNT; i++) {
    simdgroup_load(pieces[i], staging + i * 64, 8);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// The bits of the nearest float that a bfloat can hold and that is no closer to zero.
inline uint outwards(float x) {
  return (as_type<uint>(x) + 0xFFFFu) & 0xFFFF0000u;
}
