// out = LayerNorm(x) * gain + bias + plus, or with no bias, RMSNorm(x) * gain + plus. Bound by memory.
//
//   x, plus     f32   [rows][width]   `plus` may be null
//   gain, bias  f32   [width]
//   out         half  [rows][width]
//
// Work:  a block for each row, which L1 keeps between the passes. The variance has a pass of its own, since the
//        mean square less the squared mean loses it where the mean is large.
// Needs: width % 8 == 0. Reference: gpu/cpu/vision.py.
#include "common/norm.cuh"

constexpr int THREADS = 128;

DEVICE Floats8 chunk_at(const float* row, int chunk) {
  return row ? reinterpret_cast<const Floats8*>(row)[chunk] : Floats8{};
}

KERNEL(THREADS) vision_norm(const float* x, const float* gain, const float* bias, float epsilon, const float* plus,
                            int width, half* out) {
  const size_t start = size_t(blockIdx.x) * width;
  const auto less = [&](float mean, int chunk) {
    Floats8 values = reinterpret_cast<const Floats8*>(x + start)[chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] -= mean;
    return values;
  };

  float mean = 0, squares = 0;
  if (bias) {
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) {
      const Floats8 values = less(0, chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) mean += values.at[i];
    }
    mean = block_reduce<THREADS>(mean, Sum()) / width;
  }
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) squares = add_squares(squares, less(mean, chunk));
  const float scale = inverse_rms(block_reduce<THREADS>(squares, Sum()), width, epsilon);

#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) {
    const Floats8 g = chunk_at(gain, chunk), b = chunk_at(bias, chunk), p = chunk_at(plus ? plus + start : plus, chunk);
    Floats8 values = less(mean, chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = fmaf(values.at[i] * scale, g.at[i], b.at[i] + p.at[i]);
    reinterpret_cast<uint4*>(out + start)[chunk] = pack(values);
  }
}
