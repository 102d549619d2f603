// What the GEMV and the GEMM share: the inner product over one record, and the scales and bias that finish a sum.
#pragma once
#include FORMAT
#include "gemm/epilogue.cuh"
#include "moe/routing.cuh"

constexpr int X_ROW_BYTES = Record::K * 2;  // one token's inputs to one record

struct alignas(8) AccumulatorPair { Accumulator even, odd; };  // of two neighbouring channels

DEVICE AccumulatorPair operator+(AccumulatorPair a, AccumulatorPair b) { return {a.even + b.even, a.odd + b.odd}; }

// What turns two channels' sums into values.
struct ChannelTerms {
  float2 scales, bias;

  DEVICE static ChannelTerms of(const float* scales, const float* bias, int channel) {
    return {CHANNEL_SCALES ? *reinterpret_cast<const float2*>(scales + channel) : float2{}, bias_of(bias, channel)};
  }

  DEVICE float2 applied(AccumulatorPair sums, float token_scale) const {
    const float2 values = {float(sums.even), float(sums.odd)};
    if (!CHANNEL_SCALES) return values + bias;
    if (!QUANTIZED_INPUT) return {fmaf(values.x, scales.x, bias.x), fmaf(values.y, scales.y, bias.y)};
    return {fmaf(values.x * scales.x, token_scale, bias.x), fmaf(values.y * scales.y, token_scale, bias.y)};
  }
};

// The expert tiles in use. The shuffle tells the assembler that a warp agrees on it.
DEVICE u32 in_use(const ExpertTile* expert_tiles) { return __shfl_sync(ALL_LANES, expert_tiles->total, 0); }

// sums += W * x^T, for a warp's STRIPS neighbouring records and TILES tiles of eight tokens, all in shared memory.
// sums[s][j][i] is channel 2g + i / 2 of strip s, for token 2t + i % 2 of tile j.
//
// `x` is a swizzled tile, and `x_row` the row of the warp's first 8 or 16 that this lane gives to ldmatrix.
template <int STRIPS, int TILES>
DEVICE void multiply_records(Accumulator (&sums)[STRIPS][TILES][4], const u8* records, const u8* x, int x_row,
                             int x_row_bytes) {
  // With few tokens it is cheaper, and more exact, to scale a group's fp32 sum than each of its weights.
  constexpr bool SCALE_SUMS = GROUP_SCALES && TILES <= 2;
  constexpr int SUMMED_K = SCALE_SUMS ? SCALED_K : 64;
  // One ldmatrix brings two B fragments: of two tiles, or if there is only one, of two steps along K.
  constexpr int STEPS = TILES == 1 ? 2 : 1;
  RecordReader readers[STRIPS];

  // Unrolled whole, the largest tile lets the assembler dequantize so far ahead that it spills. A V100's
  // mma is fifty instructions, and its loop would outgrow the instruction cache.
#pragma unroll(STRIPS * TILES > (TIER == 70 ? 1 : 16) ? 1 : 4)
  for (int first_k = 0; first_k < Record::K; first_k += SUMMED_K) {
    Accumulator unscaled[STRIPS][TILES][4] = {};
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
    if constexpr (SCALE_SUMS) {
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

// The same for one token, whose inputs are the first row of `x`. On a V100 the mma's shuffles would take as long as
// reading the weights, so each lane multiplies its own fragment, and the four that share a channel add up at the end.
DEVICE void multiply_one_token(Accumulator (&sums)[4], const u8* record, const u8* x) {
  constexpr int GROUP_TILES = SCALED_K / 16;
  RecordReader reader;
  float own[2] = {}, unscaled[2] = {};
#pragma unroll
  for (int tile = 0; tile < Record::K / 16; ++tile) {
    half2 a[4];
    reader.fragment<false>(a, record, tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 w = unpack(a[i]);
      const float2 v = unpack(reinterpret_cast<const half2*>(x)[8 * tile + i / 2 * 4 + lane_id() % 4]);
      unscaled[i % 2] = fmaf(w.y, v.y, fmaf(w.x, v.x, unscaled[i % 2]));
    }
    if ((tile + 1) % GROUP_TILES) continue;
    own[0] += unscaled[0] * (GROUP_SCALES ? reader.scales.x : 1);
    own[1] += unscaled[1] * (GROUP_SCALES ? reader.scales.y : 1);
    unscaled[0] = unscaled[1] = 0;
  }
  sums[0] += warp_reduce<4>(own[0], Sum()), sums[2] += warp_reduce<4>(own[1], Sum());
}
