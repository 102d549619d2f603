// out = the sum of routing weight * down(x) over each row's assignments, in a step of a few rows. Bound by reading
// the weights.
//
//   x            half        [rows * top_k][inputs]   for a QUANTIZED_INPUT, with `token_scales` and `scales`
//   assignments  Assignment  [rows][top_k]            from moe_gate_up.cu
//   counts       says how many rows are live. A padding row's sum is zero.
//   weights      records (records.cuh), each expert's strips in turn. So have `scales`, and `bias` if not null.
//   shared_out   f32         [rows][outputs]          of a shared expert, or null
//   logits       f32         [rows][logits_width]     the sigmoid of column `experts` is the shared expert's weight
//   out          f32         [rows][outputs]          with `add`, the sum is added to what is there: the residual
//
// Work:   the rows share the grid equally. A block owns the same strips of all of its row's experts, so nothing passes
//         between blocks. A team of warps takes each assignment, as a GEMV of one token (gemv.cuh), with an input and
//         sums of its own.
// Early:  the rings are filled before the wait, by the assignments as they are then. The kernel before writes them long
//         before it ends, but nothing promises that. So they are only a hint, and a wrong one costs a second fill.
// Needs:  inputs % 8 == 0, top_k <= 16, 2 to 4 stages, and a block for each row.
#include "common/batch.cuh"
#include "common/sigmoid.cuh"
#include "gemm/gemv.cuh"

RESIDENT_KERNEL(THREADS, GEMV_BLOCKS) moe_down(const half* x, const Assignment* assignments, const Counts* counts,
                                               int rows, int experts, int top_k, const u8* weights, int inputs,
                                               int outputs, int stages, const float* scales, const float* token_scales,
                                               const float* shared_out, const float* logits, int logits_width, int add,
                                               const float* bias, float* out) {
  extern __shared__ __align__(128) u8 shared[];
  const int all_strips = ceil_div(outputs, STRIP), live = __shfl_sync(ALL_LANES, counts->rows, 0);
  const int records = ceil_div(inputs, Record::K), row_bytes = records * X_ROW_BYTES;
  const BlockShare share = BlockShare::of(live, all_strips);
  Team team = Team::of(top_k, uniform_warp_id());
  team.idle |= share.idle;
  const int first = share.matmul * top_k, own = team.idle ? 0 : first + team.index;  // assignments
  const Split split = {team.warps, share.strips(), records, 1};
  u8* tiles = WarpStream::past_rings(shared, stages);
  u8* tile = tiles + team.index * row_bytes;
  auto* partials = reinterpret_cast<AccumulatorPair*>(tiles + top_k * row_bytes);

  WarpStream stream(split, team, shared, stages);
  const auto fill = [&](u32 expert) { stream.fill(weights, expert * all_strips + share.first_strip()); };
  // It may be stale, or never written, so it is clamped to an expert that exists.
  const u32 hint = min(u32(load_coherent(&assignments[own].expert)), u32(experts - 1));
  fill(hint);
  const InputLoader input(tile, 0, row_bytes, inputs, team);
  input.pad();
  wait_for_inputs();
  if (stream.fits_ring()) let_next_start();
  const u32 expert = assignments[own].expert;
  input.copy(x, own);
  if (__any_sync(ALL_LANES, expert != hint)) {
    wait_copies<0>();  // or a copy of the wrong weights could land after the right ones
    fill(expert);
  }
  if (!add)  // the padding rows
    for (int i = live * outputs + blockIdx.x * THREADS + threadIdx.x; i < rows * outputs; i += gridDim.x * THREADS)
      out[i] = 0;
  if (share.idle) return;
  __syncthreads();
  stream.multiply(tile, partials + team.index * split.sum_count());
  __syncthreads();

  // Half a warp takes each pair of channels, with a lane for each assignment.
  const int rank = lane_id() % WARPS;
  for (int i = threadIdx.x / WARPS; i < share.strips() * 8; i += THREADS / WARPS) {
    const int channel = share.first_strip() * STRIP + 2 * i;
    float2 values = {0, 0};
    if (rank < top_k) {
      const Assignment assignment = assignments[first + rank];
      const ChannelTerms terms = ChannelTerms::of(scales, bias, assignment.expert * all_strips * STRIP + channel);
      const AccumulatorPair sum = split.total(partials + rank * split.sum_count(), i / 8, 0, i % 8);
      values = terms.applied(sum, QUANTIZED_INPUT ? token_scales[first + rank] : 1);
      values = {assignment.weight * values.x, assignment.weight * values.y};
    }
    values = {warp_reduce<WARPS>(values.x, Sum()), warp_reduce<WARPS>(values.y, Sum())};
    if (rank > 0 || channel >= outputs) continue;
    const size_t pair = pair_index(share.matmul, channel, outputs);
    if (shared_out) {
      const float weight = sigmoid(logits[share.matmul * logits_width + experts]);
      const float2 y = reinterpret_cast<const float2*>(shared_out)[pair];
      values = {fmaf(weight, y.x, values.x), fmaf(weight, y.y, values.y)};
    }
    if (add) Writer<ADD_FLOAT>{out}(pair, values);
    else Writer<STORE_FLOAT>{out}(pair, values);
  }
}
