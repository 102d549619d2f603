// What the two matmul kernels share: the inner product over one record, and what becomes of a finished sum.
#pragma once
#include "dequantize.cuh"

constexpr int X_ROW_BYTES = Record::K * 2;  // one token's inputs to one record

// sums += W * x^T, for a warp's STRIPS neighbouring records and TILES tiles of eight tokens, all in shared memory.
// sums[s][j][i] is channel 2g + i / 2 of strip s, for token 2t + i % 2 of tile j.
//
// `x` is a swizzled tile, and `x_row` the row of the warp's first 8 or 16 that this lane gives to ldmatrix.
template <int STRIPS, int TILES>
DEVICE void multiply_records(float (&sums)[STRIPS][TILES][4], const u8* records, const u8* x, int x_row,
                             int x_row_bytes) {
  // With few tokens it is cheaper, and more exact, to scale a group's fp32 sum than each of its weights.
  constexpr bool SCALE_SUMS = GROUP && TILES <= 2;
  constexpr int SUMMED_K = SCALE_SUMS ? GROUP : 64;
  // One ldmatrix brings two B fragments: of two tiles, or if there is only one, of two steps along K.
  constexpr int STEPS = TILES == 1 ? 2 : 1;
  RecordReader readers[STRIPS];

  // Unrolled whole, the largest tile tempts the assembler to dequantize so far ahead that it spills.
#pragma unroll(STRIPS * TILES > 16 ? 1 : 4)
  for (int first_k = 0; first_k < Record::K; first_k += SUMMED_K) {
    float unscaled[STRIPS][TILES][4] = {};
    auto& into = SCALE_SUMS ? unscaled : sums;
#pragma unroll
    for (int offset = 0; offset < SUMMED_K; offset += 16 * STEPS) {
      const u32 k = first_k + offset;
      half2 a[STEPS][STRIPS][4];
#pragma unroll
      for (int i = 0; i < STEPS * STRIPS; ++i) {
        const int step = i / STRIPS, s = i % STRIPS;
        readers[s].template fragment<!SCALE_SUMS>(a[step][s], records + s * Record::BYTES, k / 16 + step);
      }
      const u8* chunk = x + swizzled(x_row, k / 8 % 8 + lane_id() / 8 % (2 * STEPS), x_row_bytes) + k / 64 * 128;
#pragma unroll
      for (int j = 0; j < TILES; j += 2) {
        half2 b[4];
        load_matrices(b, chunk + 8 * j * x_row_bytes);
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
          mma(into[s][j], a[0][s], b[0], b[1]);
          mma(into[s][STEPS == 2 ? j : j + 1], a[STEPS - 1][s], b[2], b[3]);
        }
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

// Outputs are finished in pairs: an even channel and the next, for one token. `outputs` is even.
DEVICE size_t pair_index(u32 token, u32 channel, u32 outputs) { return size_t(token) * (outputs / 2) + channel / 2; }

template <Epilogue EPILOGUE>
struct Writer {
  void* out;

  DEVICE void operator()(size_t pair, float2 sum) const {
    if constexpr (EPILOGUE == STORE_HALF) {
      static_cast<half2*>(out)[pair] = pack(sum.x, sum.y);
    } else if constexpr (EPILOGUE == SWIGLU) {
      const float silu = __fdividef(sum.x, 1 + fast_exp2(-LOG2_E * sum.x));
      static_cast<u16*>(out)[pair] = u16(pack(silu * sum.y, 0));
    } else {
      float2& place = static_cast<float2*>(out)[pair];
      place = EPILOGUE == ADD_FLOAT ? place + sum : sum;
    }
  }
};

// Call finish(writer). The epilogue is an argument, so one build serves all four, and it is tested only here.
template <class Finish>
DEVICE void with_writer(int epilogue, void* out, Finish finish) {
  if (epilogue == STORE_HALF) finish(Writer<STORE_HALF>{out});
  else if (epilogue == SWIGLU) finish(Writer<SWIGLU>{out});
  else if (epilogue == STORE_FLOAT) finish(Writer<STORE_FLOAT>{out});
  else finish(Writer<ADD_FLOAT>{out});
}

DEVICE float2 bias_of(const float* bias, int channel) {
  return bias ? *reinterpret_cast<const float2*>(bias + channel) : float2{0, 0};
}
