// A kernel for each form of product that we use, which multiplies given matrices and stores the sums as they lie.
//
//   in   half   [blocks][192][64]          A [64][K], then B [128][K], or if transposed [K][128]; K is 64
//   out  float  [blocks][128 threads][64]  the first N / 2 are written
//
// Work: a block is one warpgroup, and one trial.
#include "common/threads.cuh"
#include "common/wgmma.cuh"

constexpr int THREADS = 128, STEPS = 4;

struct Operands { uint4 a[64][8], b[128 * 8]; };

// Where a tile has this chunk of 16 bytes.
DEVICE int place(int row, int chunk, int group_bytes, int panel_bytes) {
  return row / 8 * group_bytes + chunk / 8 * panel_bytes + swizzled(row % 8, chunk % 8, PANEL_ROW_BYTES);
}

// With a GROUP_BYTES of 2,048, the groups of B's two panels alternate.
template <int N, bool TRANSPOSED, int GROUP_BYTES = PANEL_ALIGNMENT>
DEVICE void multiply(const Operands& in, float (&out)[64]) {
  constexpr int ROW_CHUNKS = TRANSPOSED ? 16 : 8;
  constexpr int PANEL_BYTES = GROUP_BYTES == PANEL_ALIGNMENT ? 8 * GROUP_BYTES : PANEL_ALIGNMENT;
  __shared__ __align__(PANEL_ALIGNMENT) u8 a_tile[8 * PANEL_ALIGNMENT], b_tile[16 * GROUP_BYTES];

  for (int i = threadIdx.x; i < 64 * 8; i += THREADS)
    *reinterpret_cast<uint4*>(a_tile + swizzled(i / 8, i % 8, PANEL_ROW_BYTES)) = in.a[i / 8][i % 8];
  // Half of B comes by stores and half by copies, since the proxy fence must cover both.
  for (int i = threadIdx.x; i < 128 * 8; i += THREADS) {
    u8* to = b_tile + place(i / ROW_CHUNKS, i % ROW_CHUNKS, GROUP_BYTES, PANEL_BYTES);
    if (i % 2) *reinterpret_cast<uint4*>(to) = in.b[i];
    else copy_async(to, &in.b[i]);
  }
  commit_copies();
  wait_copies<0>();
  fence_proxy();
  __syncthreads();

  half2 a[STEPS][4];
  const int row = 16 * warp_id() + lane_id() % 16;
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    load_matrices(a[step], a_tile + swizzled(row, 2 * step + lane_id() / 16, PANEL_ROW_BYTES));
  float sums[N / 8][4];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) sums[i / 4][i % 4] = out[i] + 1;  // for the first product to discard

  wgmma_fence(sums, a);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const auto b = [&] {
      if constexpr (TRANSPOSED) return describe_transposed<GROUP_BYTES>(b_tile, PANEL_BYTES) + 2 * GROUP_BYTES * step;
      else return describe<GROUP_BYTES>(b_tile) + 32 * step;
    }();
    wgmma(sums, a[step], b, step > 0);
    if (step % 2) wgmma_commit();
  }
  wgmma_wait<1>();
  wgmma_wait<0>(sums);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) out[i] = sums[i / 4][i % 4];
}

#define PROBE(name, ...)                                                            \
  KERNEL(THREADS) probe_##name(const Operands* in, float (*out)[THREADS][64]) {     \
    multiply<__VA_ARGS__>(in[blockIdx.x], out[blockIdx.x][threadIdx.x]);            \
  }

PROBE(wgmma_32, 32, false)
PROBE(wgmma_64, 64, false)
PROBE(wgmma_128, 128, false)
PROBE(wgmma_64_interleaved, 64, false, 2048)
PROBE(wgmma_128_interleaved, 128, false, 2048)
PROBE(wgmma_64_transposed, 64, true)
PROBE(wgmma_128_transposed_interleaved, 128, true, 2048)
