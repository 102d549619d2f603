// Pooling for embeddings: each output is the sum of RMSNorm(residual) over a range of the step's rows.
//
//   residual  f32  [rows][width]
//   ranges    i32  [outputs][2]      the first row, and the one after the last
//   out       f32  [outputs][width]
//
// Work:  a block for each range, a tile of rows at a time. A warp finds each row's norm, and then a thread adds up
//        a column of the tile in row order, from L2.
// Needs: width % 8 == 0, and no empty range. Reference: gpu/cpu/device.py.
#include "common/norm.cuh"

constexpr int THREADS = 512, TILE_ROWS = 64;

KERNEL(THREADS) pool(const float* residual, const float* gain, float epsilon, int width, const int* ranges,
                     float* out) {
  __shared__ float scales[TILE_ROWS];
  wait_for_inputs();
  let_next_start();
  const int start = ranges[2 * blockIdx.x], stop = ranges[2 * blockIdx.x + 1];
  float4* sums = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * width);
  for (int first = start; first < stop; first += TILE_ROWS) {
    const int rows = min(stop - first, TILE_ROWS);
    const float* tile = residual + size_t(first) * width;
    for (int row = warp_id(); row < rows; row += THREADS / 32) {
      float squares = 0;
      for (int chunk = lane_id(); chunk < width / 8; chunk += 32)
        squares = add_squares(squares, reinterpret_cast<const Floats8*>(tile + row * width)[chunk]);
      squares = warp_reduce(squares, Sum());
      if (lane_id() == 0) scales[row] = inverse_rms(squares, width, epsilon);
    }
    __syncthreads();
    for (int quad = threadIdx.x; quad < width / 4; quad += THREADS) {
      const float4 g = reinterpret_cast<const float4*>(gain)[quad];
      float4 sum = first == start ? float4{} : sums[quad];
#pragma unroll 4
      for (int row = 0; row < rows; ++row) {
        const float4 x = reinterpret_cast<const float4*>(tile + row * width)[quad];
        const float scale = scales[row];
        sum = {fmaf(x.x * scale, g.x, sum.x), fmaf(x.y * scale, g.y, sum.y), fmaf(x.z * scale, g.z, sum.z),
               fmaf(x.w * scale, g.w, sum.w)};
      }
      sums[quad] = sum;
    }
    __syncthreads();  // before the next tile's scales
  }
}
