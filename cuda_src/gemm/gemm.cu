// GEMM: out = x * W^T for any number of tokens. Bound by reading W up to about 50 tokens, and by the tensor cores
// from there, where each weight is dequantized once for all of a warp's tokens.
//
//   x             half  [tokens][inputs]
//   weights       records (records.cuh)
//   out           as `epilogue` says (epilogue.cuh)
//   partials      f32   [Stream-K blocks][2][a tile's sums]   of the tile that a block ends, and the one it begins
//   counters      u32   [Stream-K blocks]                     for the tile that a block begins
//   scales        f32   [strips][16]   with CHANNEL_SCALES. A QUANTIZED_INPUT has `token_scales` too.
//   expert_tiles  ExpertTile           or null. With them it is a grouped GEMM: weights, scales and bias have each
//                                      expert's strips in turn, x and `out` have sorted rows, and `tokens` is the
//                                      most in an expert tile.
//
// Work:   whole tiles, and then Stream-K (stream_k.cuh).
// Shared: a ring of stages (stages.cuh).
// Early:  the ring's first weights are fetched before the wait, unless a router selects them.
// Needs:  inputs % 8 == 0, and without expert tiles, a record for each block.
#include "gemm/stages.cuh"

constexpr int AHEAD = STAGES - 1;
using Fetcher = StageFetcher<X_ROW_BYTES, 128, AHEAD>;  // the swizzle needs every stage to start in bank 0

RESIDENT_KERNEL(THREADS, RESIDENT) gemm(const half* x, const u8* weights, const float* bias, int tokens, int inputs,
                                        int outputs, int epilogue, void* out, int whole, float* partials, u32* counters,
                                        const float* scales, const float* token_scales,
                                        const ExpertTile* expert_tiles) {
  extern __shared__ __align__(128) u8 shared[];
  Shape shape = {tokens, inputs, outputs, nullptr, u32(ceil_div(tokens, BLOCK_TOKENS))};
  Fetcher fetcher = {x, weights, shape};
  const auto [partition, start, stop] = start_block(shared, fetcher, shape, whole, expert_tiles);
  const u32 records = shape.records();

  const int warp = uniform_warp_id();
  const int warp_strip = warp % STRIP_WARPS * WARP_STRIPS, warp_token = warp / STRIP_WARPS * WARP_TILES * 8;
  const int x_row = warp_token + lane_id() / 16 * 8 + lane_id() % 8;
  int stage = 0, free_stage = AHEAD;
#pragma unroll 1
  for (u32 record = start; record < stop;) {
    const bool has_tokens = TOKEN_WARPS == 1 ||
        __any_sync(ALL_LANES, warp_token < shape.rows(partition.first_tile + record / records).tokens);
    Sums sums = {};
#pragma unroll 1
    for (const u32 end = min(stop, record - record % records + records); record < end; ++record) {
      wait_copies<AHEAD - 1>();
      __syncthreads();  // this stage has landed, and every warp has left the one before
      if (record + AHEAD < stop) {
        fetcher.fetch_weights(shared + free_stage * Fetcher::STAGE_BYTES);
        fetcher.fetch_inputs(shared + free_stage * Fetcher::STAGE_BYTES);
        fetcher.advance();
      } else {
        let_next_start();
      }
      commit_copies();

      const u8* landed = shared + stage * Fetcher::STAGE_BYTES;
      if (has_tokens) multiply_records(sums, landed + X_BYTES + warp_strip * Record::BYTES, landed, x_row, X_ROW_BYTES);
      free_stage = stage;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    finish_tile(sums, shape, partition, record - 1, warp_strip, warp_token,
                {bias, scales, token_scales, epilogue, out, partials, counters});
  }
}
