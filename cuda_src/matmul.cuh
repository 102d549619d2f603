// What the two matmul kernels share: the inner product over one record, and what becomes of a finished sum.
#pragma once
#include "dequantize.cuh"

constexpr int X_ROW_BYTES = Record::K * 2;  // one token's inputs to one record

// sums += W * x^T, for a warp's STRIPS neighbouring records and TILES tiles of eight tokens, all in shared memory.
// sums[s][j][i] is channel 2g + i / 2 of strip s, for token 2t + i % 2 of tile j.
//
// `x` is a swizzled tile. This lane addresses its row `x_row`, and the rows 8, 16, ... after it.
template <int STRIPS, int TILES>
DEVICE void multiply_records(float (&sums)[STRIPS][TILES][4], const u8* records, const u8* x, int x_row,
                             int x_row_bytes) {
  // With few tokens it is cheaper, and more exact, to scale a group's fp32 sum than each of its weights.
  constexpr bool SCALE_SUMS = GROUP && TILES <= 2;
  constexpr int SUMMED_K = SCALE_SUMS ? GROUP : Record::K;
  RecordReader readers[STRIPS];

#pragma unroll
  for (int first_k = 0; first_k < Record::K; first_k += SUMMED_K) {
    float unscaled[STRIPS][TILES][4] = {};
    auto& into = SCALE_SUMS ? unscaled : sums;
#pragma unroll
    for (int k = first_k; k < first_k + SUMMED_K; k += 32) {
      half2 a[STRIPS][2][4];
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) {
        readers[s].template fragment<!SCALE_SUMS>(a[s][0], records + s * Record::BYTES, k / 16);
        readers[s].template fragment<!SCALE_SUMS>(a[s][1], records + s * Record::BYTES, k / 16 + 1);
      }
      const u8* chunk = x + swizzled(x_row, k / 8 % 8 + lane_id() / 8, x_row_bytes) + k / 64 * 128;
#pragma unroll
      for (int j = 0; j < TILES; ++j) {
        half2 b[4];
        load_matrices(b, chunk + 8 * j * x_row_bytes);
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) mma(into[s][j], a[s][0], b[0], b[1]);
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) mma(into[s][j], a[s][1], b[2], b[3]);
      }
    }
    if (SCALE_SUMS) {
#pragma unroll
      for (int s = 0; s < STRIPS; ++s)
#pragma unroll
        for (int j = 0; j < TILES; ++j)
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[s][j][i] = fmaf(unscaled[s][j][i], i < 2 ? readers[s].scales.x : readers[s].scales.y, sums[s][j][i]);
    }
  }
}

// Mirrored in gpu/cuda/matmul.py. Bare partial sums are STORE_FLOAT with no bias.
enum Epilogue {
  STORE_HALF,   // half [tokens][outputs]
  SWIGLU,       // half [tokens][outputs / 2]   silu(even channel) * odd channel
  STORE_FLOAT,  // f32  [tokens][outputs]
  ADD_FLOAT,    // f32  [tokens][outputs]       added to what is there: the residual
};

struct Output {
  void* data;
  const float* bias;  // or null
  int outputs;        // even
  int epilogue;

  // Finish an even channel and the next, for one token.
  DEVICE void write(int token, int channel, float2 sum) const {
    if (bias) {
      const float2 more = *reinterpret_cast<const float2*>(bias + channel);
      sum.x += more.x, sum.y += more.y;
    }
    const size_t pair = size_t(token) * (outputs / 2) + channel / 2;
    if (epilogue == STORE_HALF) {
      static_cast<half2*>(data)[pair] = pack(sum.x, sum.y);
    } else if (epilogue == SWIGLU) {
      const float silu = __fdividef(sum.x, 1 + fast_exp2(-1.44269504f * sum.x));
      static_cast<u16*>(data)[pair] = u16(pack(silu * sum.y, 0));
    } else {
      float2* out = static_cast<float2*>(data) + pair;
      if (epilogue == ADD_FLOAT) {
        const float2 old = *out;
        sum.x += old.x, sum.y += old.y;
      }
      *out = sum;
    }
  }
};
