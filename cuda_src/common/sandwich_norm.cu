// residual = (residual + RMSNorm(partial + bias)) * scale, then out = RMSNorm(residual): the norm after one block
// and the norm before the next (sandwich norm; Ding et al., 2021). Bound by latency in a decode, else by memory.
//
//   partial   f32   [rows][hidden]   a matmul's sums without bias
//   beside    f32   [rows][hidden]   a second branch, or null. Each is then normed, and their sum is normed again.
//   bias      f32   [hidden]         or null
//   residual  f32   [rows][hidden]
//   out       half  [rows][hidden]   or null
//
// Work:  a block for each row, which it holds in registers. It needs few, so that it fits beside a matmul's block.
// Needs: hidden % 8 == 0, hidden <= 8 * CHUNKS * THREADS. Reference: gpu/cpu/matmul.py.
#include "common/norm.cuh"

constexpr int THREADS = 512, CHUNKS = 2;

// A thread's share of a row. Past the row's end it is zeros.
struct Share {
  Floats8 chunks[CHUNKS];

  template <class Visit>
  DEVICE static void each(int hidden, Visit visit) {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i)
      if (const int chunk = i * THREADS + threadIdx.x; chunk < hidden / 8) visit(i, chunk);
  }

  DEVICE static Share of(const float* row, int hidden) {
    Share share = {};
    each(hidden, [&](int i, int chunk) { share.chunks[i] = reinterpret_cast<const Floats8*>(row)[chunk]; });
    return share;
  }

  DEVICE void add(const Share& more, float scale = 1) {
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; ++i) {
      float& value = chunks[i / 8].at[i % 8];
      value = (value + more.chunks[i / 8].at[i % 8]) * scale;
    }
  }

  DEVICE void normalise(const float* gain, float epsilon, int hidden) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) squares = add_squares(squares, chunks[i]);
    const float scale = inverse_rms(block_reduce<THREADS>(squares, Sum()), hidden, epsilon);
    each(hidden, [&](int i, int chunk) {
      const Floats8 gains = reinterpret_cast<const Floats8*>(gain)[chunk];
#pragma unroll
      for (int j = 0; j < 8; ++j) chunks[i].at[j] *= scale * gains.at[j];
    });
  }
};

RESIDENT_KERNEL(THREADS, 2) sandwich_norm(const float* partial, const float* bias, const float* beside,
                                          const float* partial_gain, const float* beside_gain, const float* update_gain,
                                          float update_epsilon, float scale, float* residual, const float* gain,
                                          float epsilon, int hidden, half* out) {
  if (const int i = 32 * threadIdx.x; i < hidden) {
    prefetch(update_gain + i);
    if (out) prefetch(gain + i);
    if (beside) prefetch(partial_gain + i), prefetch(beside_gain + i);
  }
  wait_for_inputs();
  let_next_start();
  const size_t first = size_t(blockIdx.x) * hidden;

  Share update = Share::of(partial + first, hidden);
  if (bias) update.add(Share::of(bias, hidden));
  if (beside) {
    Share other = Share::of(beside + first, hidden);
    update.normalise(partial_gain, update_epsilon, hidden);
    other.normalise(beside_gain, update_epsilon, hidden);
    update.add(other);
  }
  Share x = Share::of(residual + first, hidden);
  update.normalise(update_gain, update_epsilon, hidden);
  x.add(update, scale);
  Share::each(hidden, [&](int i, int chunk) { reinterpret_cast<Floats8*>(residual + first)[chunk] = x.chunks[i]; });
  if (!out) return;
  x.normalise(gain, epsilon, hidden);
  Share::each(hidden, [&](int i, int chunk) { reinterpret_cast<uint4*>(out + first)[chunk] = pack(x.chunks[i]); });
}
