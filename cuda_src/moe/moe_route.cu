// Top-k routing: select each row's experts, sort the assignments by expert, and cut them into expert tiles.
// Bound by latency.
//
//   logits        f32         [rows][logits_width]   the experts' come first
//   the arguments from `has_shared` to `expert_scales` make the `Router` (top_k.cuh)
//   counts        says how many rows are live, or is null if all are
//   assignments   Assignment  [rows][top_k]
//   sources       i32         [rows * top_k]
//   block_counts  i32         [experts][blocks]   a block's assignments to an expert, then those of all earlier blocks
//
// Work:  a warp for each row. It is a stable counting sort, so the order in which blocks arrive changes nothing.
//        Each block counts among its own rows, and the last to finish adds what earlier ones counted.
// Needs: experts <= 1024, top_k <= 32.
#include "common/batch.cuh"
#include "moe/routing.cuh"
#include "moe/top_k.cuh"

constexpr int BLOCK_ROWS = 32, THREADS = 32 * BLOCK_ROWS;

// An inclusive prefix sum over the warp.
DEVICE int warp_scan(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// Replace one expert's counts by their exclusive prefix sums, and return the total.
DEVICE int accumulate(int* block_counts, int blocks) {
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < blocks; first += 32) {
    const int block = first + lane_id();
    const int own = block < blocks ? load_coherent(block_counts + block) : 0, through = warp_scan(own);
    if (block < blocks) block_counts[block] = total + through - own;
    total += __shfl_sync(ALL_LANES, through, 31);
  }
  return total;
}

// Thread e is given the count of expert e's assignments, writes its tiles, and returns its first sorted row.
DEVICE int write_expert_tiles(int assignments, int size, ExpertTile* expert_tiles) {
  __shared__ int warp_assignments[32], warp_tiles[32];
  const int own = ceil_div(assignments, size);
  int stop = warp_scan(assignments), stop_tile = warp_scan(own);
  if (lane_id() == 31) warp_assignments[warp_id()] = stop, warp_tiles[warp_id()] = stop_tile;
  __syncthreads();
  const auto add = [](int a, int b) { return a + b; };
  const bool earlier = lane_id() < warp_id();
  stop += warp_reduce(earlier ? warp_assignments[lane_id()] : 0, add);
  stop_tile += warp_reduce(earlier ? warp_tiles[lane_id()] : 0, add);
  const int total = warp_reduce(warp_tiles[lane_id()], add), first = stop - assignments;

#pragma unroll 1
  for (int i = 0; i < own; ++i)
    expert_tiles[stop_tile - own + i] = {int(threadIdx.x), first + i * size, min(size, assignments - i * size), total};
  if (total == 0 && threadIdx.x == 0) expert_tiles[0] = {};
  return first;
}

KERNEL(THREADS) moe_route(const float* logits, int logits_width, const Counts* counts, int rows, int experts, int top_k,
                          int has_shared, int normalise, int groups, int top_groups, float scale,
                          const float* choice_bias, const float* expert_scales, int tile_tokens,
                          Assignment* assignments, int* sources, ExpertTile* expert_tiles, int* block_counts,
                          u32* counter) {
  __shared__ u32 assigned_rows[THREADS];  // of each expert: a bit for each of the block's rows
  __shared__ int totals[THREADS], firsts[THREADS];
  const int live = counts ? counts->rows : rows, blocks = gridDim.x;
  const int row = blockIdx.x * BLOCK_ROWS + uniform_warp_id();
  assigned_rows[threadIdx.x] = 0;
  if (choice_bias && 32 * threadIdx.x < experts - has_shared) prefetch(choice_bias + 32 * threadIdx.x);
  __syncthreads();
  wait_for_inputs();
  let_next_start();

  Assignment assignment = {0, NOWHERE, 0};
  if (row < live) {
    const float* own = logits + size_t(row) * logits_width;
    const Router router = {experts - has_shared, top_k - has_shared, normalise, groups, top_groups, scale,
                           choice_bias, expert_scales};
    assignment.expert = router.select(own, top_k);
    assignment.weight = router.weight(own, assignment.expert);
    if (lane_id() < top_k) atomicOr(assigned_rows + assignment.expert, 1u << warp_id());
  }
  __syncthreads();
  if (row < live && lane_id() < top_k)
    assignment.sorted_row = __popc(assigned_rows[assignment.expert] & ((1u << warp_id()) - 1));
  if (row < rows && lane_id() < top_k) assignments[row * top_k + lane_id()] = assignment;

  int count = __popc(assigned_rows[threadIdx.x]);
  if (blocks > 1) {
    if (threadIdx.x < experts) block_counts[threadIdx.x * blocks + blockIdx.x] = count;
    if (!last_to_arrive(counter, blocks)) return;
#pragma unroll 1
    for (int expert = warp_id(); expert < experts; expert += BLOCK_ROWS) {
      const int total = accumulate(block_counts + expert * blocks, blocks);
      if (lane_id() == 0) totals[expert] = total;
    }
    __syncthreads();
    count = threadIdx.x < experts ? totals[threadIdx.x] : 0;
  }
  firsts[threadIdx.x] = write_expert_tiles(count, tile_tokens, expert_tiles);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < live * top_k; i += THREADS) {
    const int source = i / top_k, expert = load_coherent(&assignments[i].expert);
    int sorted_row = load_coherent(&assignments[i].sorted_row) + firsts[expert];
    if (blocks > 1) sorted_row += load_coherent(block_counts + expert * blocks + source / BLOCK_ROWS);
    assignments[i].sorted_row = sorted_row;
    sources[sorted_row] = source;
  }
#pragma unroll 1
  for (int unused = live * top_k + threadIdx.x; unused < rows * top_k; unused += THREADS) sources[unused] = NOWHERE;
}
