// x, update [rows, WIDTH] -> stream, normed. A threadgroup holds a row in its registers. Grid: (rows).
constexpr int QUADS = (WIDTH / 4 + THREADS - 1) / THREADS;
threadgroup float partial[THREADS / LANES];
const uint start = threadgroup_position_in_grid.x * WIDTH;

float4 values[QUADS];
float4 gains[QUADS];
float squares = 0.0f;
UNROLL for (int i = 0; i < QUADS; i++) {
  const uint column = 4 * (i * THREADS + thread_index_in_threadgroup);
  values[i] = float4(0.0f);
  gains[i] = float4(0.0f);
  if (column < uint(WIDTH)) {
    gains[i] = load4(weight + column);
    float4 sum = load4(x + start + column);
    if (ADD) {
      sum += load4(update + start + column);
    }
    values[i] = float4(rounded<T>(sum.x), rounded<T>(sum.y), rounded<T>(sum.z), rounded<T>(sum.w));
    squares = dot_onto(squares, values[i], values[i]);
  }
}
squares = simd_sum(squares);
if (thread_index_in_simdgroup == 0) {
  partial[simdgroup_index_in_threadgroup] = squares;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float total = 0.0f;
UNROLL for (int i = 0; i < THREADS / LANES; i++) {
  total += partial[i];
}
const float factor = metal::precise::rsqrt(total / float(WIDTH) + as_type<float>(uint(EPS)));
UNROLL for (int i = 0; i < QUADS; i++) {
  const uint column = 4 * (i * THREADS + thread_index_in_threadgroup);
  if (column < uint(WIDTH)) {
    store4(stream + start + column, values[i]);
    store4(normed + start + column, values[i] * factor * gains[i]);
  }
}
