// Reads a buffer once and does next to nothing with it: the speed that no kernel bound by memory can beat.
//
//   data  chunks of 16 bytes, LOADS * THREADS for each block
//   sink  u32   written only if the data's bits ask for it, so that the loads cannot be optimised away
#include "common/ptx.cuh"

KERNEL(THREADS) read_memory(const void* data, u32* sink) {
  const uint4* chunks = static_cast<const uint4*>(data) + size_t(blockIdx.x) * LOADS * THREADS + threadIdx.x;
  uint4 held[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) held[i] = chunks[i * THREADS];
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) bits ^= held[i].x ^ held[i].y ^ held[i].z ^ held[i].w;
  if (bits) *sink = bits;
}
