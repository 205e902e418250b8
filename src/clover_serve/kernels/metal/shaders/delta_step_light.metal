// As delta_step.metal for one stream, in more and lighter threads, and up to the reads: delta_finish.metal norms them.
// A threadgroup runs 32 rows of one head's memory, and a team holds one row, so a thread has DK / 8 values of it.
// reads [1, rows, HV, DV]. Grid: (HV + TAPE_GROUPS, DV / 32). The last TAPE_GROUPS write the tape.
typedef Window<T, HK, DK, HV, DV, TAPS> Win;
constexpr int BATCH = 8;  // a step for each simdgroup to prepare
constexpr int THREADS = BATCH * LANES;
constexpr int PARTS = DK / (4 * TEAM);
threadgroup float4 queries[BATCH][LANES];
threadgroup float4 keys[BATCH][LANES];
threadgroup float values[BATCH][4 * LANES];
threadgroup float2 gates[BATCH];

const int head = int(threadgroup_position_in_grid.x);
const int share = int(threadgroup_position_in_grid.y);
const int worker = int(thread_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const int simd = int(simdgroup_index_in_threadgroup);
const int rows = projected_shape[0];
const int folded = kept[0];
const Win window = {tape, projected, conv, conv, folded, folded + rows};
if (head >= HV) {
  const int room = rows > ROOM ? rows : ROOM;
  const int group = share * TAPE_GROUPS + head - HV;
  write_tape(window, folded, new_tape, TAPS - 1 + room, group * THREADS + worker, DV / 32 * TAPE_GROUPS * THREADS);
  return;
}

const int channel = 32 * share + worker / TEAM;
const int member = worker % TEAM;
const int first_cell = (head * DV + channel) * (DK / 4) + member;
float4 cells[PARTS];
UNROLL for (int part = 0; part < PARTS; part++) {
  cells[part] = reinterpret_cast<const device float4*>(memory)[first_cell + part * TEAM];
}
for (int first = 0; first < window.steps; first += BATCH) {
  const int count = metal::min(BATCH, window.steps - first);
  if (simd < count) {
    const float2 pair = gates_at(window, first + simd, head, decay_rate[head], dt_bias[head]);
    const float4 value = value_at<0>(window, first + simd, head, lane);
    UNROLL for (int i = 0; i < 4; i++) {
      values[simd][4 * lane + i] = value[i];
    }
    keys[simd][lane] = key_at<0>(window, first + simd, head, lane);
    queries[simd][lane] = query_at<0>(window, first + simd, head, lane);
    if (lane == 0) {
      gates[simd] = pair;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int i = 0; i < count; i++) {
    const int row = first + i - folded;
    if (row == 0) {
      UNROLL for (int part = 0; part < PARTS; part++) {
        reinterpret_cast<device float4*>(new_memory)[first_cell + part * TEAM] = cells[part];
      }
    }
    // S = decay S;  S += beta (v - S k) k'
    const float2 pair = gates[i];
    float recalled = 0.0f;
    UNROLL for (int part = 0; part < PARTS; part++) {
      recalled = dot_onto(recalled, cells[part], keys[i][part * TEAM + member]);
    }
    const float change = pair.y * (values[i][channel] - pair.x * team_sum(recalled));
    float read = 0.0f;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const float4 key = keys[i][part * TEAM + member];
      cells[part] = metal::fma(float4(change), key, pair.x * cells[part]);
      read = dot_onto(read, cells[part], queries[i][part * TEAM + member]);
    }
    read = team_sum(read);
    if (row >= 0 && member == 0) {
      reads[(row * HV + head) * DV + channel] = read;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
