// How far each row of one result lies from that of another. The tuner reads these sums in place of the results.
//
//   got, wanted  half or f32  [rows][2 * pairs]   f32 if `wide`. `offset` is taken from every value.
//   sums         f32          [rows][5]           of (got - wanted)² and wanted², which a NaN or an infinity spoils;
//                                                 then the greatest |got - wanted|, wanted and -wanted
//
// Work: a block for each row. Reference: tests/gpu/cuda/test_compare.py.
#include "common/threads.cuh"

constexpr int THREADS = 256, SUMS = 2, MAXIMA = 3;

DEVICE float2 pair_at(const void* values, size_t index, bool wide) {
  return wide ? static_cast<const float2*>(values)[index] : unpack(static_cast<const half2*>(values)[index]);
}

KERNEL(THREADS) compare(const void* got, const void* wanted, int pairs, int wide, float offset, float* sums) {
  float own[SUMS + MAXIMA] = {0, 0, 0, -infinity(), -infinity()};
  const auto add = [&](float error, float value) {
    own[0] += error * error;
    own[1] += value * value;
    own[2] = fmaxf(own[2], fabsf(error));
    own[3] = fmaxf(own[3], value);
    own[4] = fmaxf(own[4], -value);
  };
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const size_t index = size_t(blockIdx.x) * pairs + pair;
    const float2 a = pair_at(got, index, wide), b = pair_at(wanted, index, wide);
    add(a.x - b.x, b.x - offset);
    add(a.y - b.y, b.y - offset);
  }
#pragma unroll
  for (int i = 0; i < SUMS + MAXIMA; ++i) {
    const float total = i < SUMS ? block_reduce<THREADS>(own[i], Sum()) : block_reduce<THREADS>(own[i], Max());
    if (threadIdx.x == 0) sums[blockIdx.x * (SUMS + MAXIMA) + i] = total;
  }
}
