// One warp's routing of one row: its top-k experts, and their routing weights.
// It needs experts <= 1024 and groups <= 32.
#pragma once
#include "common/sigmoid.cuh"
#include "common/threads.cuh"

// Lane j gets the j-th best expert by `score`. A lane looks at a run of experts, but for those with a bit in `taken`.
// A tie goes to the first, and NaN counts as minus infinity, so any logits at all give distinct experts that exist.
template <class Score>
DEVICE int select_top_k(Score score, int first, int held, u32 taken, int top_k) {
  int own = 0;
#pragma unroll 1
  for (int rank = 0; rank < top_k; ++rank) {
    float best = -infinity();
    int at = -1;
#pragma unroll 4
    for (int i = 0; i < held; ++i) {
      const float value = fmaxf(score(first + i), -infinity());
      if (!(taken >> i & 1) && (at < 0 || value > best)) best = value, at = i;
    }
    const float top = warp_reduce(best, Max());
    const int winner = __ffs(__ballot_sync(ALL_LANES, at >= 0 && best == top)) - 1;
    if (lane_id() == winner) taken |= 1u << at;
    const int expert = __shfl_sync(ALL_LANES, first + at, winner);
    if (lane_id() == rank) own = expert;
  }
  return own;
}

// A bit for each of the `kept` groups whose two best scores add up to most. A tie goes to the first.
template <class Score>
DEVICE u32 select_groups(Score score, int groups, int size, int kept) {
  const int lanes = 1 << (31 - __clz(32 / groups)), group = lane_id() / lanes;  // neighbours share a group
  float best = -infinity(), second = -infinity();
#pragma unroll 2
  for (int i = lane_id() % lanes; i < (group < groups ? size : 0); i += lanes) {
    const float value = fmaxf(score(group * size + i), -infinity());
    second = fmaxf(second, fminf(best, value)), best = fmaxf(best, value);
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, best, distance);
    second = fmaxf(fmaxf(second, __shfl_xor_sync(ALL_LANES, second, distance)), fminf(best, other));
    best = fmaxf(best, other);
  }
  const float sum = __shfl_sync(ALL_LANES, best + second, lane_id() * lanes % 32);  // now lane g has group g
  int ahead = 0;
#pragma unroll 2
  for (int other = 0; other < groups; ++other) {
    const float theirs = __shfl_sync(ALL_LANES, sum, other);
    ahead += theirs > sum || (theirs == sum && other < lane_id());
  }
  return __ballot_sync(ALL_LANES, lane_id() < groups && ahead < kept);
}

// `Router` of gpu/routing.py. Its scores are sigmoids if it has a bias.
struct Router {
  int experts, top_k;  // without a shared expert in the stack, which is number `experts` and has rank `top_k`
  int normalise, groups, top_groups;
  float scale;
  const float *bias, *expert_scales;

  // Lane j < ranks gets the row's j-th expert.
  DEVICE int select(const float* logits, int ranks) const {
    const int each = ceil_div(experts, 32), first = lane_id() * each, held = min(each, experts - first);
    const auto biased = [&](int expert) { return sigmoid(logits[expert]) + bias[expert]; };
    u32 barred = 0;
    if (top_groups < groups) {
      const int size = experts / groups;
      const u32 kept = select_groups(biased, groups, size, top_groups);
#pragma unroll 1
      for (int i = 0; i < held; ++i) barred |= (~kept >> (first + i) / size & 1) << i;
    }
    const int own = bias ? select_top_k(biased, first, held, barred, min(ranks, top_k))
                         : select_top_k([&](int expert) { return logits[expert]; }, first, held, 0, min(ranks, top_k));
    return lane_id() == top_k ? experts : own;
  }

  // Of this lane's expert, once all are selected.
  DEVICE float weight(const float* logits, int selected) const {
    const int expert = lane_id() < top_k ? selected : 0;
    const float own = logits[expert], best = __shfl_sync(ALL_LANES, own, 0);
    const float score = bias ? sigmoid(own) : fast_exp2(LOG2_E * (own - best));
    float total = normalise && lane_id() < top_k ? score : 0;
#pragma unroll 4
    for (int i = lane_id(); i < (normalise || bias ? 0 : experts); i += 32)
      total += fast_exp2(LOG2_E * (logits[i] - best));
    total = warp_reduce(total, Sum()) + 1e-20f;  // sigmoids may all be zero
    const float share = bias && !normalise ? score : score / total;
    return lane_id() < top_k ? share * scale * (expert_scales ? expert_scales[expert] : 1) : 1;
  }
};
