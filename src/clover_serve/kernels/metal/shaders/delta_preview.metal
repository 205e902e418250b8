// projected [up to 32 rows, columns] -> out [rows, HV * DV]. A threadgroup takes one value head. Grid: (HV).
// A block's queries, keys and values do not fit in threadgroup memory together, so `block` has three uses in turn.
typedef Window<T, HK, DK, HV, DV, TAPS> Win;
constexpr int SIMDGROUPS = 2 * DV / LANES;
constexpr int BATCH = LANES / 2;
threadgroup float4 block[LANES][LANES];
threadgroup float shares[LANES][LANES + 1];  // of each row in the block's rows, and last in history
threadgroup float4 queries[SIMDGROUPS][LANES];
threadgroup float4 recalled[SIMDGROUPS][LANES];
threadgroup float2 gates[BATCH];

const int head = int(threadgroup_position_in_grid.x);
const int worker = int(thread_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const int simd = int(simdgroup_index_in_threadgroup);
const int rows = projected_shape[0];
const int folded = kept[0];
const Win window = {tape, projected, conv, conv_right, folded, folded + rows};
const float rate = decay_rate[head];
const float shift = dt_bias[head];

// First the keys and values of the kept rows, which are folded into the memory.
Held<DK> held;
load_memory(held, memory + head * DV * DK, worker);
for (int first = 0; first < folded; first += BATCH) {
  const int count = metal::min(BATCH, folded - first);
  for (int i = simd; i < count; i += SIMDGROUPS) {
    const float2 pair = gates_at(window, first + i, head, rate, shift);
    block[BATCH + i][lane] = value_at<0>(window, first + i, head, lane);
    block[i][lane] = key_at<0>(window, first + i, head, lane);
    if (lane == 0) {
      gates[i] = pair;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = 0; i < count; i++) {
    memorize(held, block[i], block[BATCH + i], gates[i], worker);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Then the block's keys. Lane s scores row s.
for (int row = simd; row < rows; row += SIMDGROUPS) {
  block[row][lane] = key_at<RIGHT>(window, folded + row, head, lane);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const float slot = history_bias[head] + history_c[head] * metal::precise::log(float(rows) / float(REFERENCE_ROWS));
for (int row = simd; row < rows; row += SIMDGROUPS) {
  const float4 query = query_at<RIGHT>(window, folded + row, head, lane) * logit_scale[head];
  float score = -INFINITY;
  for (int other = 0; other < rows; other++) {
    const float product = simd_sum(dot_onto(0.0f, query, block[other][lane]));
    score = lane == other ? product : score;
  }
  const float top = metal::max(simd_max(score), slot);
  const float odds = metal::precise::exp(score - top);
  const float history = metal::precise::exp(slot - top);
  const float total = simd_sum(odds) + history;
  shares[row][lane] = odds / total;
  if (lane == 0) {
    const float decay = DECAY ? gates_at(window, folded + row, head, rate, shift).x : 1.0f;
    shares[row][LANES] = history / total * decay * metal::precise::rsqrt(float(DK));
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Last the block's values, while the queries visit the memory, a row for each simdgroup at a time.
for (int row = simd; row < rows; row += SIMDGROUPS) {
  block[row][lane] = value_at<RIGHT>(window, folded + row, head, lane);
}
for (int first = 0; first < rows; first += SIMDGROUPS) {
  const int row = first + simd;
  if (row < rows) {
    queries[simd][lane] = query_at<RIGHT>(window, folded + row, head, lane);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = 0; i < metal::min(SIMDGROUPS, rows - first); i++) {
    const float4 read = recall(held, queries[i], worker);
    if (worker % TEAM == 0) {
      recalled[i][worker / TEAM] = read;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (row < rows) {
    float4 read = float4(0.0f);
    if (in_head(lane, DV)) {
      read = recalled[simd][lane];
    }
    read *= shares[row][LANES];
    for (int other = 0; other < rows; other++) {
      read = metal::fma(float4(shares[row][other]), block[other][lane], read);
    }
    const device T* z = projected + row * Win::COLUMNS + Win::TAPE_COLUMNS + head * DV;
    store_gated_norm<DV>(read, z, norm, as_type<float>(uint(EPS)), out + (row * HV + head) * DV, lane);
  }
}
