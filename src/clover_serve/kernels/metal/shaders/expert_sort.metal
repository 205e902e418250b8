// A counting sort of ids [rows, slots]: `ordered` gets the ids, and `places` where each slot went.
// A threadgroup places the slots of one expert. Grid: (experts).
threadgroup uint earlier[THREADS / LANES];
threadgroup uint found[THREADS / LANES];
const uint expert = threadgroup_position_in_grid.x;
const uint count = uint(ids_shape[0] * ids_shape[1]);

uint below = 0;
uint own = 0;
for (uint slot = thread_index_in_threadgroup; slot < count; slot += THREADS) {
  const uint id = uint(ids[slot]);
  below += id < expert ? 1u : 0u;
  own += id == expert ? 1u : 0u;
}
uint place = simd_prefix_exclusive_sum(own);
below = simd_sum(below);
own = simd_sum(own);
if (thread_index_in_simdgroup == 0) {
  earlier[simdgroup_index_in_threadgroup] = below;
  found[simdgroup_index_in_threadgroup] = own;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint i = 0; i < uint(THREADS / LANES); i++) {
  place += earlier[i] + (i < simdgroup_index_in_threadgroup ? found[i] : 0u);
}
for (uint slot = thread_index_in_threadgroup; slot < count; slot += THREADS) {
  if (uint(ids[slot]) == expert) {
    ordered[place] = expert;
    places[slot] = place;
    place++;
  }
}
