// A permutation of columns, out[row][i] = x[row][order[i]]: for a matrix that stores its inputs in another order
// (GPTQ's act-order), and to drop the padding of heads.
//
//   x         half  [rows][width]   or null, to take RMSNorm(residual) * gain in its place
//   residual  f32   [rows][width]
//   order     i32   [outputs]
//
// Work:  a block for each row.
// Needs: width % 8 == 0, outputs % 2 == 0.
#include "common/norm.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) reorder(const half* x, const float* residual, const float* gain, float epsilon, int width,
                        const int* order, int outputs, half* out) {
  wait_for_inputs();
  let_next_start();
  const size_t first = size_t(blockIdx.x) * width;
  float scale = 0;
  if (!x) {
    float squares = 0;
    for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS)
      squares = add_squares(squares, reinterpret_cast<const Floats8*>(residual + first)[chunk]);
    scale = inverse_rms(block_reduce<THREADS>(squares, Sum()), width, epsilon);
  }
  half2* pairs = reinterpret_cast<half2*>(out + size_t(blockIdx.x) * outputs);
#pragma unroll 4
  for (int pair = threadIdx.x; pair < outputs / 2; pair += THREADS) {
    const int2 from = reinterpret_cast<const int2*>(order)[pair];
    const auto normed = [&](int input) { return residual[first + input] * scale * gain[input]; };
    pairs[pair] = x ? x[first + from.x].bits | u32(x[first + from.y].bits) << 16 : pack(normed(from.x), normed(from.y));
  }
}
