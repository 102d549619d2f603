// residual += partial + bias, then out = RMSNorm(residual) * gain. Bound by memory.
//
//   residual     f32   [*][hidden]
//   row_indices  i32   [rows]           which rows of the residual to take (NOWHERE for none), or null for the first
//   partial      f32   [rows][hidden]   a matmul's sums without bias, or null to add nothing
//   bias         f32   [hidden]         or null. It is added here, so that it counts once when the matmul is sharded.
//   out          half  [rows][hidden]
//
// Work:  a block for each row. A thread reads back only what it wrote itself.
// Needs: hidden % 8 == 0.
#include "common/norm.cuh"
#include "moe/routing.cuh"

constexpr int THREADS = 256;

DEVICE void add(Floats8& x, Floats8 more) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] += more.at[i];
}

KERNEL(THREADS) add_norm(float* residual, const int* row_indices, const float* partial, const float* bias,
                         const float* gain, float epsilon, int hidden, half* out) {
  for (int i = 32 * threadIdx.x; i < hidden; i += 32 * THREADS) prefetch(gain + i);
  wait_for_inputs();
  let_next_start();
  const size_t row = blockIdx.x;
  const int source = row_indices ? row_indices[row] : row;
  if (source == NOWHERE) return;
  Floats8* values = reinterpret_cast<Floats8*>(residual + size_t(source) * hidden);

  float squares = 0;
  for (int chunk = threadIdx.x; chunk < hidden / 8; chunk += THREADS) {
    Floats8 x = values[chunk];
    if (partial) {
      add(x, reinterpret_cast<const Floats8*>(partial + row * hidden)[chunk]);
      if (bias) add(x, reinterpret_cast<const Floats8*>(bias)[chunk]);
      values[chunk] = x;
    }
    squares = add_squares(squares, x);
  }
  const float scale = inverse_rms(block_reduce<THREADS>(squares, Sum()), hidden, epsilon);

  for (int chunk = threadIdx.x; chunk < hidden / 8; chunk += THREADS)
    reinterpret_cast<uint4*>(out + row * hidden)[chunk] =
        normalised(values[chunk], scale, reinterpret_cast<const Floats8*>(gain)[chunk]);
}
