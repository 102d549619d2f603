// Dynamic per-token activation quantization for W8A8: scale = max |x| / 127.5, and code = x / scale. Bound by latency.
//
//   x            half  [rows][inputs]   or null, to take RMSNorm(residual) * gain, in fp32, in its place
//   residual     f32   [*][inputs]      its rows `row_indices`, or its first rows if that is null
//   row_indices  i32   [rows]           a row whose index is NOWHERE is skipped
//   codes        s8    [rows][inputs, padded to a multiple of 16]   the padding meets weights of zero
//   scales       f32   [rows]           not finite if any of the row's values is not, so that overflow still shows
//
// Work:  a block for each row, which it reads twice.
// Needs: inputs % 8 == 0. Reference: gpu/formats/w8a8.py.
#include "common/norm.cuh"
#include "moe/routing.cuh"

constexpr int THREADS = 512;

DEVICE u32 four_codes(const float* values, float factor, float scale) {
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    word |= u32(min(max(__float2int_rn(values[i] * factor / scale), -128), 127) & 255) << 8 * i;
  return word;
}

KERNEL(THREADS) quantize_w8a8(const half* x, const float* residual, const int* row_indices, const float* gain,
                              float epsilon, int inputs, u8* codes, float* scales) {
  if (!x && 32 * threadIdx.x < inputs) prefetch(gain + 32 * threadIdx.x);
  wait_for_inputs();
  let_next_start();
  const int row = row_indices ? row_indices[blockIdx.x] : blockIdx.x;
  if (row == NOWHERE) return;

  // The norm's own factor is the same for the whole row, so it can wait until the largest value is known.
  float squares = 0;
  const auto load = [&](int chunk) {
    if (x) return unpack<BF16>(reinterpret_cast<const uint4*>(x + size_t(row) * inputs)[chunk]);
    Floats8 values = reinterpret_cast<const Floats8*>(residual + size_t(row) * inputs)[chunk];
    const Floats8 gains = reinterpret_cast<const Floats8*>(gain)[chunk];
    squares = add_squares(squares, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= gains.at[i];
    return values;
  };

  int largest = 0;  // as bits, where NaN is above infinity: fmaxf would drop it
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < inputs / 8; chunk += THREADS) {
    const Floats8 values = load(chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_int(values.at[i]) & 0x7fffffff);
  }
  largest = block_reduce<THREADS>(largest, [](int a, int b) { return max(a, b); });
  const float factor = x ? 1 : inverse_rms(block_reduce<THREADS>(squares, Sum()), inputs, epsilon);
  const float absmax = __int_as_float(largest) * factor, scale = (absmax < 1e-30f ? 1e-30f : absmax) / 127.5f;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;

  uint2* own = reinterpret_cast<uint2*>(codes + size_t(blockIdx.x) * ceil_div(inputs, 16) * 16);
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < inputs / 8; chunk += THREADS) {
    const Floats8 values = load(chunk);
    own[chunk] = {four_codes(values.at, factor, scale), four_codes(values.at + 4, factor, scale)};
  }
}
