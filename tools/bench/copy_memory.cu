// Copies a buffer: the bandwidth that is usually quoted for a card, with bytes read and written both counted.
//
//   data, copy  chunks of 16 bytes, LOADS * THREADS for each block
#include "common/ptx.cuh"

KERNEL(THREADS) copy_memory(const void* data, void* copy) {
  const size_t first = size_t(blockIdx.x) * LOADS * THREADS + threadIdx.x;
  uint4 held[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) held[i] = static_cast<const uint4*>(data)[first + i * THREADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) static_cast<uint4*>(copy)[first + i * THREADS] = held[i];
}
