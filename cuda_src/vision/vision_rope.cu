// Axial RoPE (Heo et al., 2024, arXiv:2403.13298) on queries and keys, in place. Bound by memory.
//
//   qkv          half  [patches][3][heads][size]
//   coordinates  i32   [patches][2]         the row and column of each
//   rope         f32   [*][size / 4][2]     cosine and sine, by coordinate
//
// Pair i is element i of each half of a head. The first size / 4 pairs turn by the row, and the rest by the column.
//
// Work:  a block for each patch, and a thread takes two neighbouring pairs.
// Needs: size % 8 == 0. Reference: gpu/cpu/vision.py.
#include "common/ptx.cuh"

constexpr int THREADS = 192;

KERNEL(THREADS) vision_rope(half* qkv, int heads, int size, const int* coordinates, const float* rope) {
  const u32 per_axis = size / 8, per_head = 2 * per_axis;  // threads
  half2* row = reinterpret_cast<half2*>(qkv + size_t(blockIdx.x) * 3 * heads * size);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < 2 * heads * per_head; i += THREADS) {
    const u32 head = i / per_head, part = i % per_head, axis = part >= per_axis;
    const int coordinate = coordinates[2 * blockIdx.x + axis];
    const float4 turn = reinterpret_cast<const float4*>(rope)[coordinate * per_axis + part - axis * per_axis];
    half2 *low = row + head * 2 * per_head + part, *high = low + per_head;
    const float2 a = unpack(*low), b = unpack(*high);
    *low = pack(a.x * turn.x - b.x * turn.y, a.y * turn.z - b.y * turn.w);
    *high = pack(b.x * turn.x + a.x * turn.y, b.y * turn.z + a.y * turn.w);
  }
}
