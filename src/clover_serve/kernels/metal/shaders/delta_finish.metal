// The gated norm of the last rows of reads [1, room + rows, HV, DV], whose queries had unit length.
// A simdgroup takes one row of one value head. Grid: (HV / SIMDGROUPS, rows).
const int head = int(threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup);
const int row = int(threadgroup_position_in_grid.y);
const int lane = int(thread_index_in_simdgroup);
const int room = reads_shape[1] - projected_shape[0];

float4 read = float4(0.0f);
if (in_head(lane, DV)) {
  read = load4(reads + ((room + row) * HV + head) * DV + 4 * lane) * metal::precise::rsqrt(float(DK));
}
const device T* z = projected + (row + 1) * projected_shape[1] - (HV - head) * DV;
store_gated_norm<DV>(read, z, norm, as_type<float>(uint(EPS)), out + (row * HV + head) * DV, lane);
