// The ranks' logits, as an all-gather leaves them, into whole rows.
//
//   parts  f32  [ranks][samples][width, made even]   rank r's begin at token min(r * width, vocab - width)
//   out    f32  [samples][vocab, made even]
//
// Work: the grid is (runs of tokens, samples).
#include "common/ptx.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) ranks_join(const float* parts, int width, int vocab, float* out) {
  const int token = blockIdx.x * THREADS + threadIdx.x, rank = token / width;
  if (token >= vocab) return;
  const size_t sample = blockIdx.y, part = rank * gridDim.y + sample;
  out[sample * (vocab + vocab % 2) + token] =
      parts[part * (width + width % 2) + token - min(rank * width, vocab - width)];
}
