// projected [rows, columns] -> out [rows, HV * DV], and each stream's folded memory and new tape.
// Grid: (HV + TAPE_GROUPS, streams).
// A threadgroup runs one value head through the kept rows and then the new ones, BATCH steps at a time.
// The last TAPE_GROUPS threadgroups write the tape meanwhile.
typedef Window<T, HK, DK, HV, DV, TAPS> Win;
constexpr int BATCH = 16;
constexpr int THREADS = 2 * DV;
threadgroup float4 queries[BATCH][LANES];
threadgroup float4 keys[BATCH][LANES];
threadgroup float4 values[BATCH][LANES];  // a step's value, and then what its query read
threadgroup float2 gates[BATCH];

const int head = int(threadgroup_position_in_grid.x);
const int worker = int(thread_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const int simd = int(simdgroup_index_in_threadgroup);
const int stream = int(threadgroup_position_in_grid.y);
const int start = offsets[stream];
const int rows = offsets[stream + 1] - start;
const int folded = kept[stream];
const Win window = {OWN(tape), projected + start * Win::COLUMNS, conv, conv, folded, folded + rows};
if (head >= HV) {
  const int room = rows > ROOM ? rows : ROOM;
  write_tape(window, folded, OWN(new_tape), TAPS - 1 + room, (head - HV) * THREADS + worker, TAPE_GROUPS * THREADS);
  return;
}

Held<DK> held;
load_memory(held, OWN(memory) + head * DV * DK, worker);
for (int first = 0; first < window.steps; first += BATCH) {
  const int count = metal::min(BATCH, window.steps - first);
  for (int i = simd; i < count; i += THREADS / LANES) {
    const float2 pair = gates_at(window, first + i, head, decay_rate[head], dt_bias[head]);
    values[i][lane] = value_at<0>(window, first + i, head, lane);
    keys[i][lane] = key_at<0>(window, first + i, head, lane);
    queries[i][lane] = query_at<0>(window, first + i, head, lane) * metal::precise::rsqrt(float(DK));
    if (lane == 0) {
      gates[i] = pair;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int i = 0; i < count; i++) {
    if (first + i == folded) {
      store_memory(held, OWN(new_memory) + head * DV * DK, worker);
    }
    memorize(held, keys[i], values[i], gates[i], worker);
    if (first + i >= folded) {
      const float4 read = recall(held, queries[i], worker);
      simdgroup_barrier(mem_flags::mem_threadgroup);
      if (worker % TEAM == 0) {
        values[i][worker / TEAM] = read;
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // The simdgroup that finishes a step also prepares the next in its place, so no barrier follows.
  for (int i = simd; i < count; i += THREADS / LANES) {
    const int row = start + first + i - folded;
    if (row >= start) {
      const device T* z = projected + row * Win::COLUMNS + Win::TAPE_COLUMNS + head * DV;
      store_gated_norm<DV>(values[i][lane], z, norm, as_type<float>(uint(EPS)), out + (row * HV + head) * DV, lane);
    }
  }
}
