// One warp's routing of one row: its top-k experts, and their routing weights. It needs experts <= 1024.
#pragma once
#include "common/threads.cuh"

// Lane j gets the row's j-th best expert. A tie goes to the first, and NaN counts as minus infinity, so any
// logits at all give distinct experts that exist.
DEVICE int select_top_k(const float* logits, int experts, int top_k) {
  const int each = ceil_div(experts, 32), first = lane_id() * each, held = min(each, experts - first);
  u32 taken = 0;
  int own = 0;
#pragma unroll 1
  for (int rank = 0; rank < top_k; ++rank) {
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

// The softmax at this lane's expert, over the top-k experts or over all.
DEVICE float routing_weight(int expert, const float* logits, int experts, int top_k, bool normalise) {
  const float own = logits[expert], best = __shfl_sync(ALL_LANES, own, 0);
  const float weight = fast_exp2(LOG2_E * (own - best));
  float total = normalise && lane_id() < top_k ? weight : 0;
#pragma unroll 4
  for (int i = lane_id(); i < (normalise ? 0 : experts); i += 32) total += fast_exp2(LOG2_E * (logits[i] - best));
  return weight / warp_reduce(total, Sum());
}
