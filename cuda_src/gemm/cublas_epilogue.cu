// The bias and the epilogue, for a slab of sums that cuBLAS has left. Bound by memory.
//
//   sums  f32  [tokens][channels]   of outputs [first, first + channels)
//   out   as `epilogue` says (epilogue.cuh)
//
// Work: a block for each token. A thread asks for several pairs before it stores any.
#include "gemm/epilogue.cuh"

constexpr int THREADS = 256, PAIRS = 8;

KERNEL(THREADS) cublas_epilogue(const float* sums, int first, int channels, const float* bias, int outputs,
                                int epilogue, void* out) {
  const float2* row = reinterpret_cast<const float2*>(sums + size_t(blockIdx.x) * channels);
#pragma unroll 1
  for (int pair = threadIdx.x; pair < channels / 2; pair += PAIRS * THREADS) {
    float2 held[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int own = min(pair + i * THREADS, channels / 2 - 1);
      held[i] = row[own] + bias_of(bias, first + 2 * own);
    }
    with_writer(epilogue, out, [&](auto write) {
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
        if (const int own = pair + i * THREADS; own < channels / 2)
          write(pair_index(blockIdx.x, first + 2 * own, outputs), held[i]);
    });
  }
}
