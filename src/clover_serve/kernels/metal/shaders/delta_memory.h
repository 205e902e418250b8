// One head's memory [DV, DK], held in the registers of a threadgroup of 2 * DV threads.
//
// A team of lanes owns four rows. Each member has every eighth float4 of them, so a team's loads are contiguous.

template <int DK>
struct Held {
  float4 cells[4][DK / (4 * TEAM)];
};

template <int DK>
METAL_FUNC int cell_index(int worker, int row, int part) {
  return (4 * (worker / TEAM) + row) * (DK / 4) + part * TEAM + worker % TEAM;
}

template <int DK>
METAL_FUNC void load_memory(thread Held<DK>& held, const device float* from, int worker) {
  UNROLL for (int row = 0; row < 4; row++) {
    UNROLL for (int part = 0; part < DK / (4 * TEAM); part++) {
      held.cells[row][part] = reinterpret_cast<const device float4*>(from)[cell_index<DK>(worker, row, part)];
    }
  }
}

template <int DK>
METAL_FUNC void store_memory(const thread Held<DK>& held, device float* to, int worker) {
  UNROLL for (int row = 0; row < 4; row++) {
    UNROLL for (int part = 0; part < DK / (4 * TEAM); part++) {
      reinterpret_cast<device float4*>(to)[cell_index<DK>(worker, row, part)] = held.cells[row][part];
    }
  }
}

// The team's four elements of the memory times `probe`.
template <int DK>
METAL_FUNC float4 recall(const thread Held<DK>& held, const threadgroup float4* probe, int worker) {
  float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  UNROLL for (int part = 0; part < DK / (4 * TEAM); part++) {
    const float4 quad = probe[part * TEAM + worker % TEAM];
    UNROLL for (int row = 0; row < 4; row++) {
      sums[row] = dot_onto(sums[row], held.cells[row][part], quad);
    }
  }
  return team_sum(float4(sums[0], sums[1], sums[2], sums[3]));
}

// S = decay S;  S += beta (v - S k) k'
template <int DK>
METAL_FUNC void memorize(
    thread Held<DK>& held,
    const threadgroup float4* key,
    const threadgroup float4* value,
    float2 gates,
    int worker) {
  const float4 wanted = value[worker / TEAM];
  const float4 change = gates.y * (wanted - gates.x * recall(held, key, worker));
  UNROLL for (int part = 0; part < DK / (4 * TEAM); part++) {
    const float4 quad = key[part * TEAM + worker % TEAM];
    UNROLL for (int row = 0; row < 4; row++) {
      held.cells[row][part] = metal::fma(float4(change[row]), quad, gates.x * held.cells[row][part]);
    }
  }
}
