// Top-k and top-p (nucleus sampling: Holtzman et al., 2020) by radix select, with no sort. It lowers each row's cutoff
// to the least key that includes `top_k` tokens, or `top_p` of the mass that is left.
// Layouts and the work split are in sampling.cuh.
//
// A search is two launches: a histogram of the keys' high bits finds a coarse bin, and a histogram of the low
// bits within that bin finds the key. Weights are integers, so the order of the atomics changes nothing.
//
//   histograms  u64  [samples][BINS]   zero before and after
#include "sampling/sampling.cuh"

constexpr int BINS = 2048, OWN_BINS = BINS / THREADS;
static_assert(BINS * BINS == KEYS, "two levels resolve a key");

// A mass is taken against the top of its coarse bin, so that the unlikeliest tokens keep their precision.
constexpr float MASS_ONE = (1u << 31) / SLICE;
DEVICE u32 mass_in_bin(int key) { return u32(MASS_ONE * expf(key % BINS * (-1.0f / KEY_ONE)) + 0.5f); }
DEVICE float bin_scale(int coarse_bin) { return expf(coarse_bin * (-float(BINS) / KEY_ONE)); }

// The sum of `value` over the threads before this one, and over all of them.
DEVICE float2 before_and_total(float value) {
  __shared__ float warp_totals[THREADS / 32];
  float through = value;
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const float earlier = __shfl_up_sync(ALL_LANES, through, gap);
    if (lane_id() >= gap) through += earlier;
  }
  if (lane_id() == 31) warp_totals[warp_id()] = through;
  __syncthreads();
  const float in_warp = __shfl_up_sync(ALL_LANES, through, 1);
  float before = lane_id() ? in_warp : 0, total = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (warp < warp_id()) before += warp_totals[warp];
    total += warp_totals[warp];
  }
  return {before, total};
}

KERNEL(THREADS) sample_cutoff(const Counts* counts, const Row* rows, const int* row_indices,
                              const Settings* slot_settings, const float* scores, int stride, int known, int by_mass,
                              int fine, u64* histograms, u32* counters, Progress* progress) {
  __shared__ u32 bins[BINS];
  const int sample = blockIdx.y;
  if (sample >= counts->samples) return;
  const Row row = rows[row_indices[sample]];
  const Settings settings = slot_settings[row.slot];
  const Progress so_far = progress[sample];
  if (!is_drawn(settings, row, so_far) || (by_mass ? settings.top_p >= 1 : settings.top_k <= 0)) return;
  u64* histogram = histograms + sample * BINS;
  scores += size_t(sample) * stride;

  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
  __syncthreads();
  for_slice(known, [&](int token) {
    const int key = key_of(distance_below(so_far.best_score, scores[token], settings.temperature));
    if (key <= so_far.cutoff && (!fine || key / BINS == so_far.coarse_bin))
      atomicAdd(bins + (fine ? key % BINS : key / BINS), by_mass ? mass_in_bin(key) : 1);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    if (bins[bin]) atomicAdd(histogram + bin, u64(bins[bin]));
  if (!last_to_arrive(counters + sample, gridDim.x)) return;

  float weights[OWN_BINS], own = 0;
#pragma unroll
  for (int i = 0; i < OWN_BINS; ++i) {
    const int bin = threadIdx.x * OWN_BINS + i;
    weights[i] = float(atomicExch(histogram + bin, 0)) * (by_mass ? bin_scale(fine ? so_far.coarse_bin : bin) : 1);
    own += weights[i];
  }
  const float2 sums = before_and_total(own);
  const float wanted = fine ? so_far.still_wanted : by_mass ? settings.top_p * sums.y : settings.top_k;

  // The first bin that brings the running weight up to what is wanted. If none does, the last: all are kept.
  int found = BINS - 1;
  float running = sums.x, still_wanted = infinity();
#pragma unroll
  for (int i = 0; i < OWN_BINS; ++i) {
    if (still_wanted == infinity() && weights[i] > 0 && running + weights[i] >= wanted)
      found = threadIdx.x * OWN_BINS + i, still_wanted = wanted - running;
    running += weights[i];
  }
  found = block_reduce<THREADS>(found, Min());
  if (threadIdx.x != found / OWN_BINS) return;
  if (fine) progress[sample].cutoff = min(so_far.cutoff, so_far.coarse_bin * BINS + found);
  else progress[sample].coarse_bin = found, progress[sample].still_wanted = still_wanted;
}
