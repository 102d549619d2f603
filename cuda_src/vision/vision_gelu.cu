// GELU in place, as x * (1 + tanh(x * P(x * x))) / 2. The coefficients of P choose its kind: see gpu/vision.py.
//
// Work: a thread takes a chunk of eight. Bound by L2, where the matmul has just left them.
#include "common/threads.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) vision_gelu(half* x, int chunks, float c0, float c1, float c2, float c3, float c4) {
  const int chunk = blockIdx.x * THREADS + threadIdx.x;
  if (chunk >= chunks) return;
  Floats8 values = unpack<BF16>(reinterpret_cast<uint4*>(x)[chunk]);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = values.at[i], square = value * value;
    const float curve = value * fmaf(fmaf(fmaf(fmaf(c4, square, c3), square, c2), square, c1), square, c0);
    values.at[i] = __fdividef(value, 1 + fast_exp2(-2 * LOG2_E * curve));
  }
  reinterpret_cast<uint4*>(x)[chunk] = pack(values);
}
