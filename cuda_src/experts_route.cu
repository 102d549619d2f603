// Choose each row's experts, then sort the visits by expert and cut them into bundles. Bound by latency.
//
//   logits   f32     [rows][experts, padded to an even number]
//   counts   says how many rows are live, or is null if all are
//   visits   Visit   [rows][chosen]
//   sources  i32     [rows * chosen]
//   tallies  i32     [experts][blocks]   a block's visits to an expert, and then those of all earlier blocks
//
// Work:  a warp for each row. A visit's place is a count of the visits before it, so no order of arrival can
//        change it. Each block counts among its own rows, and the last to finish adds what earlier ones counted.
// Needs: experts <= 1024, chosen <= 32.
#include "batch.cuh"
#include "routes.cuh"
#include "threads.cuh"

constexpr int BLOCK_ROWS = 32, THREADS = 32 * BLOCK_ROWS;

// Lane j gets the row's j-th best expert. A tie goes to the first, and NaN counts as minus infinity, so any
// logits at all give distinct experts that exist.
DEVICE int choose(const float* logits, int experts, int chosen) {
  const int each = ceil_div(experts, 32), first = lane_id() * each, held = min(each, experts - first);
  u32 taken = 0;
  int own = 0;
#pragma unroll 1
  for (int rank = 0; rank < chosen; ++rank) {
    float best = -infinity();
    int at = -1;
#pragma unroll 4
    for (int i = 0; i < held; ++i) {
      const float logit = fmaxf(logits[first + i], -infinity());
      if (!(taken >> i & 1) && (at < 0 || logit > best)) best = logit, at = i;
    }
    const float top = warp_reduce(best, Max());
    const int winner = __ffs(__ballot_sync(ALL_LANES, at >= 0 && best == top)) - 1;
    if (lane_id() == winner) taken |= 1u << at;
    const int expert = __shfl_sync(ALL_LANES, first + at, winner);
    if (lane_id() == rank) own = expert;
  }
  return own;
}

// The softmax at this lane's expert, over the chosen experts or over all.
DEVICE float share_of(int expert, const float* logits, int experts, int chosen, bool normalise) {
  const float own = logits[expert], best = __shfl_sync(ALL_LANES, own, 0);
  const float weight = fast_exp2(LOG2_E * (own - best));
  float total = normalise && lane_id() < chosen ? weight : 0;
#pragma unroll 4
  for (int i = lane_id(); i < (normalise ? 0 : experts); i += 32) total += fast_exp2(LOG2_E * (logits[i] - best));
  return weight / warp_reduce(total, Sum());
}

// The sum over this lane and those before it.
DEVICE int warp_scan(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// Replace one expert's tallies by the sums of those before each, and return the sum of all.
DEVICE int accumulate(int* tallies, int blocks) {
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < blocks; first += 32) {
    const int block = first + lane_id();
    const int own = block < blocks ? load_coherent(tallies + block) : 0, through = warp_scan(own);
    if (block < blocks) tallies[block] = total + through - own;
    total += __shfl_sync(ALL_LANES, through, 31);
  }
  return total;
}

// Thread e comes with the count of expert e's visits, writes its bundles, and leaves with its first place.
DEVICE int write_bundles(int visits, int size, Bundle* bundles) {
  __shared__ int warp_visits[32], warp_bundles[32];
  const int own = ceil_div(visits, size);
  int stop = warp_scan(visits), stop_bundle = warp_scan(own);
  if (lane_id() == 31) warp_visits[warp_id()] = stop, warp_bundles[warp_id()] = stop_bundle;
  __syncthreads();
  const auto add = [](int a, int b) { return a + b; };
  const bool earlier = lane_id() < warp_id();
  stop += warp_reduce(earlier ? warp_visits[lane_id()] : 0, add);
  stop_bundle += warp_reduce(earlier ? warp_bundles[lane_id()] : 0, add);
  const int total = warp_reduce(warp_bundles[lane_id()], add), first = stop - visits;

#pragma unroll 1
  for (int i = 0; i < own; ++i)
    bundles[stop_bundle - own + i] = {int(threadIdx.x), first + i * size, min(size, visits - i * size), total};
  if (total == 0 && threadIdx.x == 0) bundles[0] = {};
  return first;
}

KERNEL(THREADS) experts_route(const float* logits, const Counts* counts, int rows, int experts, int chosen,
                              int normalise, int bundle_tokens, Visit* visits, int* sources, Bundle* bundles,
                              int* tallies, u32* counter) {
  __shared__ u32 visitors[THREADS];  // of each expert: a bit for each of the block's rows
  __shared__ int totals[THREADS], firsts[THREADS];
  const int live = counts ? counts->rows : rows, blocks = gridDim.x;
  const int row = blockIdx.x * BLOCK_ROWS + uniform_warp_id();
  visitors[threadIdx.x] = 0;
  __syncthreads();
  wait_for_inputs();
  let_next_start();

  Visit visit = {0, NOWHERE, 0};
  if (row < live) {
    const float* own = logits + size_t(row) * (experts + experts % 2);
    visit.expert = choose(own, experts, chosen);
    visit.share = share_of(visit.expert, own, experts, chosen, normalise);
    if (lane_id() < chosen) atomicOr(visitors + visit.expert, 1u << warp_id());
  }
  __syncthreads();
  if (row < live) visit.place = __popc(visitors[visit.expert] & ((1u << warp_id()) - 1));
  if (row < rows && lane_id() < chosen) visits[row * chosen + lane_id()] = visit;

  int count = __popc(visitors[threadIdx.x]);
  if (blocks > 1) {
    if (threadIdx.x < experts) tallies[threadIdx.x * blocks + blockIdx.x] = count;
    if (!last_to_arrive(counter, blocks)) return;
#pragma unroll 1
    for (int expert = warp_id(); expert < experts; expert += BLOCK_ROWS) {
      const int total = accumulate(tallies + expert * blocks, blocks);
      if (lane_id() == 0) totals[expert] = total;
    }
    __syncthreads();
    count = threadIdx.x < experts ? totals[threadIdx.x] : 0;
  }
  firsts[threadIdx.x] = write_bundles(count, bundle_tokens, bundles);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < live * chosen; i += THREADS) {
    const int source = i / chosen, expert = load_coherent(&visits[i].expert);
    int place = load_coherent(&visits[i].place) + firsts[expert];
    if (blocks > 1) place += load_coherent(tallies + expert * blocks + source / BLOCK_ROWS);
    visits[i].place = place;
    sources[place] = source;
  }
#pragma unroll 1
  for (int place = live * chosen + threadIdx.x; place < rows * chosen; place += THREADS) sources[place] = NOWHERE;
}
