// After wide_attention.cu: merge the partial results of split contexts, and rotate a packed cache's output back.
// Bound by latency. With one KV head, a lone request is split over every SM, and merging its megabytes in the last
// block to arrive would take longer than the attention. Layouts are in wide.cuh.
//
//   scales  f32  [kv_heads][4][HEAD]   as in kv_packed.cuh, or null for a 16-bit cache
//
// Work:  the grid is wide_attention's, and split s of n merges queries s, s + n, and so on. A warp holds a query.
//        If that leaves warps over, several share its splits, and then merge in order.
// Early: before the wait it reads the host's `counts` and items.
#include "attention/wide.cuh"

constexpr int QUADS = HEAD / 4, OWN_QUADS = QUADS / 32;

// A lane's channels of a head, over some of the keys.
struct Merged {
  float out[4 * OWN_QUADS] = {};
  float base = NO_SCORE, sum = 0;

  DEVICE void add(const float4* partial) {
    const float4 statistics = partial[QUADS];
    const float best = fmaxf(base, statistics.x), kept = fast_exp2(base - best), added = fast_exp2(statistics.x - best);
    base = best, sum = fmaf(sum, kept, statistics.y * added);
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i) {
      const float4 more = partial[lane_id() + 32 * i];
      float* x = out + 4 * i;
      x[0] = fmaf(x[0], kept, more.x * added), x[1] = fmaf(x[1], kept, more.y * added);
      x[2] = fmaf(x[2], kept, more.z * added), x[3] = fmaf(x[3], kept, more.w * added);
    }
  }

  DEVICE void publish(float4* partial) const {
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      partial[lane_id() + 32 * i] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    if (lane_id() == 0) partial[QUADS] = {base, sum, 0, 0};
  }

  // The output of an item that was not split.
  DEVICE void take(const uint2* head) {
    sum = 1;
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i) {
      const uint2 words = head[lane_id() + 32 * i];
      const float2 low = unpack_fp16(words.x), high = unpack_fp16(words.y);
      out[4 * i] = low.x, out[4 * i + 1] = low.y, out[4 * i + 2] = high.x, out[4 * i + 3] = high.y;
    }
  }

  DEVICE void finish(uint2* head, const float4* scales) {
    if (scales) hadamard<32>(out);
    const float inverse = 1 / sum;
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i) {
      const float4 by = scales ? scales[lane_id() + 32 * i] : float4{1, 1, 1, 1};
      const float* x = out + 4 * i;
      head[lane_id() + 32 * i] = {pack(x[0] * inverse * by.x, x[1] * inverse * by.y),
                                  pack(x[2] * inverse * by.z, x[3] * inverse * by.w)};
    }
  }
};

KERNEL(THREADS) wide_merge(const Counts* counts, const DecodeItem* decode_items, const PrefillItem* prefill_items,
                           int heads, int group, const float* scales, const float* partials, half* out) {
  __shared__ float4 shares[WARPS][QUADS + 1];
  const WideItem item(counts, decode_items, prefill_items, heads, group);
  wait_for_inputs();
  let_next_start();
  if (item.spare || item.split >= item.queries || (item.splits == 1 && !scales)) return;
  const int own = ceil_div(item.queries - item.split, item.splits), at_once = min(own, WARPS);
  const int warp = uniform_warp_id(), sharing = min(WARPS / at_once, item.splits), share = warp / at_once;
  if (scales) scales += (blockIdx.x * 4 + 3) * HEAD;  // the OUTPUT row

#pragma unroll 1
  for (int index = warp % at_once; index < own; index += WARPS) {  // once for every warp, if any share
    const int query = item.split + index * item.splits;
    uint2* head = reinterpret_cast<uint2*>(out + item.head(query) * HEAD);
    Merged merged;
    if (item.splits > 1 && share < sharing)
#pragma unroll 4
      for (int split = share; split < item.splits; split += sharing)
        merged.add(reinterpret_cast<const float4*>(partials + item.partial(split, query)));
    if (sharing > 1) merged.publish(shares[warp]), __syncthreads();
    if (share > 0) return;
#pragma unroll 1
    for (int other = 1; other < sharing; ++other) merged.add(shares[warp + other * at_once]);
    if (item.splits == 1) merged.take(head);
    merged.finish(head, reinterpret_cast<const float4*>(scales));
  }
}
