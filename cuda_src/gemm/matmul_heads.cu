// A matmul for each head, out[row][head] = weights[head] * x[row][head]: what latent attention has on either side.
// With few rows it is bound by reading the weights once, and with many by shared memory.
//
//   x        half  [rows][heads][width]       only the first `inputs` of a head are read
//   weights  half  [heads][outputs][inputs]
//   out      half  [rows][heads][outputs]
//
// Work:    the grid is (64 outputs, heads, BLOCK_ROWS rows). A warp keeps its 16 outputs' weights in registers, as the
//          A of every mma, and the rows stream past them. A sum's order depends on nothing but `inputs`.
// Layout:  a product takes its inputs in any order that A and B agree on. So lane t of a quad has inputs 8t to 8t + 7
//          of each 32, which serve two mmas, and nothing is repacked. A's rows g and g + 8 are outputs 2g and 2g + 1.
// Overlap: all of a warp's weights are on their way before wait_for_inputs().
// Needs:   inputs <= MAX_INPUTS, inputs % 8 == 0, width % 8 == 0, outputs % 16 == 0. Reference: gpu/cpu/latent.py.
#include "common/threads.cuh"

constexpr int THREADS = 128, BLOCK_ROWS = 128, TILE_ROWS = 16, MAX_INPUTS = 512, STEPS = MAX_INPUTS / 32;
constexpr int ROW_CHUNKS = MAX_INPUTS / 8 + 4;  // the four spare put neighbouring rows in different banks

using Tile = uint4[TILE_ROWS][ROW_CHUNKS];

// Start the block copying a tile, with zeros past `rows`, and past `inputs` to the end of that step.
DEVICE void fetch(Tile& tile, const half* x, int row_stride, int rows, int inputs) {
  const int row = threadIdx.x / 8;
#pragma unroll 1
  for (int chunk = threadIdx.x % 8; chunk < 4 * ceil_div(inputs, 32); chunk += 8)
    copy_async_or_zero(&tile[row][chunk], x + row * row_stride + 8 * chunk, row < rows && 8 * chunk < inputs);
  commit_copies();
}

KERNEL(THREADS) matmul_heads(const half* x, int rows, int width, const half* weights, int outputs, int inputs,
                             half* out) {
  __shared__ Tile tiles[2];
  const int g = lane_id() / 4, t = lane_id() % 4, head = blockIdx.y, heads = gridDim.y;
  const int output = 64 * blockIdx.x + 16 * warp_id() + 2 * g;
  const uint4* own = reinterpret_cast<const uint4*>(weights + (size_t(head) * outputs + output) * inputs) + t;
  uint4 even[STEPS], odd[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    even[step] = odd[step] = {0, 0, 0, 0};
    if (output < outputs && 32 * step + 8 * t < inputs) even[step] = own[4 * step], odd[step] = own[4 * step + inputs / 8];
  }
  wait_for_inputs();
  let_next_start();

  const int start = blockIdx.z * BLOCK_ROWS, stop = min(start + BLOCK_ROWS, rows);
  const auto fetch_from = [&](int first) {
    fetch(tiles[first / TILE_ROWS % 2], x + (size_t(first) * heads + head) * width, heads * width, stop - first, inputs);
  };
  fetch_from(start);
#pragma unroll 1
  for (int first = start; first < stop; first += TILE_ROWS) {
    wait_copies<0>();
    __syncthreads();  // this tile has landed, and every warp has left the one before
    if (first + TILE_ROWS < stop) fetch_from(first + TILE_ROWS);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (32 * step >= inputs) break;
      const uint4 a = even[step], b = odd[step];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint4 v = tiles[first / TILE_ROWS % 2][8 * n + g][4 * step + t];
        mma(sums[n], {a.x, b.x, a.y, b.y}, v.x, v.y);
        mma(sums[n], {a.z, b.z, a.w, b.w}, v.z, v.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = i / 2, e = i % 2, row = first + 8 * n + 2 * t + e;
      if (row < stop && output < outputs)
        *reinterpret_cast<half2*>(out + (size_t(row) * heads + head) * outputs + output) = pack(sums[n][e], sums[n][2 + e]);
    }
  }
}
