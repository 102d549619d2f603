// out = source[rows]: it looks up positions, brings neighbouring patches together, and copies. Bound by memory.
//
//   source  f32  [*][width]
//   rows    i32  [count]          or null for the first ones
//   out     f32  [count][width]
//
// Work:  a block for each row.
// Needs: width % 4 == 0.
#include "common/ptx.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) vision_rows(const float* source, const int* rows, int width, float* out) {
  const float4* from = reinterpret_cast<const float4*>(source + size_t(rows ? rows[blockIdx.x] : blockIdx.x) * width);
  float4* to = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * width);
#pragma unroll 1
  for (int i = threadIdx.x; i < width / 4; i += THREADS) to[i] = from[i];
}
