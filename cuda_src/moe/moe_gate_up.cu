// Top-k routing, and the gated unit of each assignment, in a step of a few rows. Bound by reading the weights.
//
//   logits       f32         [rows][logits_width]   the experts' come first
//   the arguments from `has_shared` to `expert_scales` make the `Router` (top_k.cuh)
//   counts       says how many rows are live. Nothing is written for the others.
//   residual     f32         [rows][inputs]   x is RMSNorm(residual) * gain
//   x            half        [rows][inputs]   in its place for a QUANTIZED_INPUT, with `token_scales` and `scales`
//   weights      records (records.cuh), each expert's strips in turn. So have `scales`, and `bias` if not null.
//   assignments  Assignment  [rows][top_k]    for moe_down.cu. They are not sorted: `sorted_row` is their index.
//   gated        half        [rows * top_k][outputs / 2]
//
// Work:   the assignments share the grid equally, and each is a GEMV of one token (gemv.cuh). Every block selects its
//         own expert from the logits, which is sooner done than a launch or a counter could pass it on. The n-th best
//         takes n rounds, so the first experts' weights keep memory busy while the last are selected.
//         Rows that select the same expert read it at the same time, and L2 serves all but the first.
// Needs:  inputs % 8 == 0, 2 to 4 stages, and a block for each assignment.
#include "common/batch.cuh"
#include "gemm/gemv.cuh"
#include "moe/top_k.cuh"

constexpr int BLOCKS = __CUDA_ARCH__ >= 1200 ? 1 : GEMV_BLOCKS;  // with two, sm_120's assembler would spill

RESIDENT_KERNEL(THREADS, BLOCKS) moe_gate_up(const float* logits, int logits_width, const Counts* counts, int experts,
                                             int top_k, int has_shared, int normalise, int groups, int top_groups,
                                             float scale, const float* choice_bias, const float* expert_scales,
                                             const half* x, const float* residual,
                                             const float* gain, float epsilon, const u8* weights, int inputs,
                                             int outputs, int stages, const float* scales, const float* token_scales,
                                             const float* bias, int epilogue, Assignment* assignments, half* gated) {
  extern __shared__ __align__(128) u8 shared[];
  const int all_strips = ceil_div(outputs, STRIP);
  const int records = ceil_div(inputs, Record::K), row_bytes = records * X_ROW_BYTES;
  const BlockShare share = BlockShare::of(__shfl_sync(ALL_LANES, counts->rows, 0) * top_k, all_strips);
  const int row = share.matmul / top_k, rank = share.matmul % top_k;
  const Split split = {WARPS, share.strips(), records, 1};
  u8* tile = WarpStream::past_rings(shared, stages);
  auto* partials = reinterpret_cast<AccumulatorPair*>(tile + row_bytes);
  int* selected = reinterpret_cast<int*>(partials) + WARPS;  // past what the norm borrows

  const Team block = Team::all();
  WarpStream stream(split, block, shared, stages);
  const InputLoader input(tile, 0, row_bytes, inputs, block);
  if (!QUANTIZED_INPUT && 32 * threadIdx.x < inputs) prefetch(gain + 32 * threadIdx.x);
  if (choice_bias && 32 * threadIdx.x < experts - has_shared) prefetch(choice_bias + 32 * threadIdx.x);
  input.pad();
  wait_for_inputs();
  if (share.idle) return;

  const float* own_logits = logits + row * logits_width;
  const Router router = {experts - has_shared, top_k - has_shared, normalise, groups, top_groups, scale,
                         choice_bias, expert_scales};
  int lane_expert = 0;
  if (block.member == 0) {
    lane_expert = router.select(own_logits, rank + 1);
    if (lane_id() == rank) *selected = lane_expert;
  }
  __syncthreads();
  const size_t earlier_strips = *selected * all_strips;
  stream.fill(weights, earlier_strips + share.first_strip());

  // The blocks of a row's last assignment have selected all of its experts, so the first of them writes the routing.
  if (block.member == 0 && rank == top_k - 1 && share.block == 0) {
    const float weight = router.weight(own_logits, lane_expert);
    const int index = row * top_k + lane_id();
    if (lane_id() < top_k) assignments[index] = {lane_expert, index, weight};
  }
  if (QUANTIZED_INPUT) input.copy(x, row);
  else input.norm(residual, row, gain, epsilon, partials);
  __syncthreads();
  if (stream.fits_ring()) let_next_start();  // only now, so that moe_down's early look finds the assignments
  // Worked out now, which leaves the main loop one more register.
  const int pairs = min(share.strips() * 8, outputs / 2 - share.first_strip() * 8);
  const u32 first_pair = share.matmul * (outputs / 2) + share.first_strip() * 8;
  stream.multiply(tile, partials);
  __syncthreads();

  const Writer<SWIGLU> write = {gated, __shfl_sync(ALL_LANES, epilogue, 0)};  // as in `finish_tile`
  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const int channel = share.first_strip() * STRIP + 2 * i;
    const ChannelTerms terms = ChannelTerms::of(scales, bias, earlier_strips * STRIP + channel);
    const AccumulatorPair sum = split.total(partials, i / 8, 0, i % 8);
    const float2 values = terms.applied(sum, QUANTIZED_INPUT ? token_scales[row] : 1);
    write(first_pair + i, values);
  }
}
