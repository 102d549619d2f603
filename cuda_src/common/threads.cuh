// How threads share work: reductions in a fixed order, tiles without bank conflicts, and reductions across blocks.
#pragma once
#include "common/ptx.cuh"

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
// The same, but the assembler then knows that a warp agrees on it, and keeps what follows from it out of the
// main loop. All lanes must call it together.
DEVICE int uniform_warp_id() { return __shfl_sync(ALL_LANES, warp_id(), 0); }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Tiles in shared memory are rows of 16-byte chunks, and a row's chunks are permuted by its index.
// The eight rows that ldmatrix reads together then lie in different banks. Rows are multiples of 128 bytes.
DEVICE int swizzled(int row, int chunk, int row_bytes) { return row * row_bytes + (chunk ^ (row & 7)) * 16; }

DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }
DEVICE int shuffle_xor(int value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }

struct Sum { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return fmaxf(a, b); } };
struct Min { DEVICE int operator()(int a, int b) const { return min(a, b); } };

// Combine over each run of LANES lanes. All of them get the result.
template <int LANES = 32, class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int mask = LANES / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Combine over the block. Every thread must call it, and gets the result.
template <int THREADS, class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
  __shared__ T parts[THREADS / 32];
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading `parts`
  if (lane_id() == 0) parts[warp_id()] = value;
  __syncthreads();
  value = parts[0];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, parts[warp]);
  return value;
}

// True in the last of `blocks` blocks to call it, which then sees all that the others wrote before their call.
// That block adds up their results in index order: no block waits, and the sum is the same on every run.
// The counter starts at zero, and wraps back to zero for the next launch.
DEVICE bool last_to_arrive(u32* counter, int blocks) {
  __threadfence();
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

// Eight neighbouring values: one 16-byte chunk in 16 bits, and two in fp32.
struct alignas(16) Floats8 { float at[8]; };

DEVICE uint4 pack(const Floats8& v) {
  return {pack(v.at[0], v.at[1]), pack(v.at[2], v.at[3]), pack(v.at[4], v.at[5]), pack(v.at[6], v.at[7])};
}

template <bool IS_BF16>
DEVICE Floats8 unpack(uint4 chunk) {
  const float2 a = unpack<IS_BF16>(chunk.x), b = unpack<IS_BF16>(chunk.y);
  const float2 c = unpack<IS_BF16>(chunk.z), d = unpack<IS_BF16>(chunk.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}
