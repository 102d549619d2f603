// GEMV: out = x * W^T for up to 8 tokens. Bound by reading W once.
//
//   x             half  [tokens][inputs]   or null, to take RMSNorm(residual) * gain in its place
//   residual      f32   [*][inputs]        its rows `row_indices`, or its first rows if that is null
//   weights       records (records.cuh)
//   out           as `epilogue` says (epilogue.cuh)
//   scales        f32   [strips][16]       with CHANNEL_SCALES. A QUANTIZED_INPUT has `token_scales` too, and no norm.
//   expert_tiles  ExpertTile               or null. With them, weights, scales and bias have each expert's strips in
//                                          turn, x, `row_indices` and `out` have sorted rows, and `tokens` is unused.
//
// Work:   as gemv.cuh says, and nothing passes between blocks. The expert tiles in use share the grid equally, and
//         each is a matmul of its own.
// Early:  the rings are filled, and the gain prefetched, before the wait, unless a router selects the weights.
// Needs:  inputs % 8 == 0, 2 to 4 stages, and a block for each expert tile.
#include "gemm/gemv.cuh"

RESIDENT_KERNEL(THREADS, GEMV_BLOCKS) gemv(const half* x, const float* residual, const int* row_indices,
                                           const float* gain, float epsilon, const u8* weights, const float* bias,
                                           int tokens, int inputs, int outputs, int epilogue, void* out, int stages,
                                           const float* scales, const float* token_scales,
                                           const ExpertTile* expert_tiles) {
  extern __shared__ __align__(128) u8 shared[];
  const int all_strips = ceil_div(outputs, STRIP);
  ExpertTile rows = {0, 0, tokens};
  BlockShare share = BlockShare::all(all_strips);
  if (expert_tiles) {
    wait_for_inputs();
    share = BlockShare::of(in_use(expert_tiles), all_strips);
    if (share.idle) return;
    rows = expert_tiles[share.matmul];
    tokens = __shfl_sync(ALL_LANES, rows.tokens, 0);
  }

  const int records = ceil_div(inputs, Record::K), row_bytes = records * X_ROW_BYTES;
  const size_t earlier_strips = rows.expert * all_strips;
  const Split split = {WARPS, share.strips(), records, tokens};
  u8* tile = WarpStream::past_rings(shared, stages);
  auto* partials = reinterpret_cast<AccumulatorPair*>(tile + tokens * row_bytes);

  // The weights depend on nothing, so they load while the input is computed, copied and normalized.
  WarpStream stream(split, Team::all(), shared, stages);
  stream.fill(weights, earlier_strips + share.first_strip());
  if (!QUANTIZED_INPUT && !x && 32 * threadIdx.x < inputs) prefetch(gain + 32 * threadIdx.x);
  const Team team = Team::of(tokens, warp_id());
  const InputLoader input(tile, team.index, row_bytes, inputs, team);
  input.pad();
  wait_for_inputs();
  if (stream.fits_ring()) let_next_start();
  const int source = rows.first + team.index;
  if (QUANTIZED_INPUT || x) input.copy(x, source);
  else input.norm(residual, row_indices && !team.idle ? row_indices[source] : source, gain, epsilon, partials);
  __syncthreads();
  stream.multiply(tile, partials);
  __syncthreads();

  for (int i = threadIdx.x; i < share.strips() * tokens * 8; i += THREADS) {
    const int pair = i % 8, strip = i / 8 % share.strips(), token = i / 8 / share.strips();
    const int channel = (share.first_strip() + strip) * STRIP + 2 * pair, row = rows.first + token;
    if (channel >= outputs) continue;
    const AccumulatorPair sum = split.total(partials, strip, token, pair);
    const ChannelTerms terms = ChannelTerms::of(scales, bias, earlier_strips * STRIP + channel);
    const float2 values = terms.applied(sum, QUANTIZED_INPUT ? token_scales[row] : 1);
    with_writer(epilogue, out, [&](auto write) { write(pair_index(row, channel, outputs), values); });
  }
}
