// Multiplies fragments that stay in registers: the rate that no kernel built on mma.sync can beat.
//
//   sums  float [blocks][THREADS]   so that the products cannot be optimised away
//
// Each warp does `rounds` * CHAINS products of 16 x 16 by 16 x 8. The chains are independent, which hides the
// instruction's latency.
#include "common/ptx.cuh"

// Two fp16 values of either sign between 1/8 and 2. A card draws less power on zeros, and so runs faster.
DEVICE half2 noise(u32 index) {
  u32 bits = (threadIdx.x * 64 + index + 1) * 0x9e3779b9;
  bits = (bits ^ bits >> 15) * 0x85ebca6b;
  return (bits & 0x8fff8fff) | 0x30003000;
}

KERNEL(THREADS) multiply_registers(int rounds, float* sums) {
  const half2 a[4] = {noise(0), noise(1), noise(2), noise(3)};
  half2 b[CHAINS][2];
  float c[CHAINS][4] = {};
#pragma unroll
  for (int i = 0; i < CHAINS; ++i) b[i][0] = noise(4 + 2 * i), b[i][1] = noise(5 + 2 * i);
#pragma unroll 4
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) mma(c[i], a, b[i][0], b[i][1]);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < CHAINS; ++i) sum += c[i][0] + c[i][1] + c[i][2] + c[i][3];
  sums[blockIdx.x * THREADS + threadIdx.x] = sum;
}
