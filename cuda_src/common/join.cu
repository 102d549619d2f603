// Finish a projection whose parts differ in format, and so had a matmul each. Bound by memory.
//
//   sums  f32   [rows][channels]   of one part
//   ups   f32   [rows][up_width]   or null. With them, `sums` are the gates of a gated `epilogue`,
//                                  and the ups are the columns from `first_up` on.
//   out   half  [rows][outputs]    columns [first, first + channels) are written
//
// Work:  a block for each row.
// Needs: every width and column is even.
#include "gemm/epilogue.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) join(const float* sums, const float* ups, int up_width, int first_up, int channels, int first,
                     int outputs, int epilogue, half* out) {
  wait_for_inputs();
  let_next_start();
#pragma unroll 4
  for (int channel = 2 * threadIdx.x; channel < channels; channel += 2 * THREADS) {
    const size_t from = pair_index(blockIdx.x, channel, channels), to = pair_index(blockIdx.x, first + channel, outputs);
    float2 pair = reinterpret_cast<const float2*>(sums)[from];
    if (ups) {
      const float2 up = reinterpret_cast<const float2*>(ups)[pair_index(blockIdx.x, first_up + channel, up_width)];
      pair = {gated_unit(epilogue, pair.x, up.x), gated_unit(epilogue, pair.y, up.y)};
    }
    Writer<STORE_HALF>{out}(to, pair);
  }
}
