// RoPE, KV append and attention for one-token spans. Bound by reading each key and value once: the query
// heads that share a KV head are the rows of one mma tile. Layouts are in kv_cache.cuh.
//
//   out       half  [rows][heads][HEAD]
//   partials  f32   [items][heads][PARTIAL]   only for spans that are split
//   counters  u32   [items][kv_heads]
//
// Work:   the grid is (KV heads, items), and an item is a run of one request's pages. Each warp streams 16
//         tokens of every page through a ring of its own. The warps' results merge in order, and so do the
//         items', in the last block of a request to finish.
// Shared: the queries, then the rings.
// Needs:  heads / kv_heads <= 16. STAGES pages in each ring.
#include "attention.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = PAGE_TOKENS / WARPS;
constexpr int QUERY_BYTES = 16 * HEAD_BYTES, STAGE_BYTES = 2 * KEYS * HEAD_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
constexpr int PARTIAL = HEAD + 8;  // a head's undivided output, its base and sum, and padding against bank conflicts
static_assert(16 * PARTIAL * 4 <= RING_BYTES, "a warp leaves its result in its ring");

// Four channels of a head, over some of the keys.
struct Partial {
  float4 out = {0, 0, 0, 0};
  float base = NO_SCORE, sum = 0;

  DEVICE void merge(float4 more, float4 statistics) {
    const float best = fmaxf(base, statistics.x), a = fast_exp2(base - best), b = fast_exp2(statistics.x - best);
    out = {out.x * a + more.x * b, out.y * a + more.y * b, out.z * a + more.z * b, out.w * a + more.w * b};
    sum = sum * a + statistics.y * b;
    base = best;
  }

  DEVICE uint2 finished() const {
    const float scale = 1 / sum;
    return {pack(out.x * scale, out.y * scale), pack(out.z * scale, out.w * scale)};
  }
};

DEVICE void leave_result(float* result, const Attention<1>& attention, int group) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int head = lane_id() / 4 + 8 * h, t = lane_id() % 4;
    const float sum = attention.total(0, h);
    if (head >= group) continue;
    float2* pairs = reinterpret_cast<float2*>(result + head * PARTIAL);
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n) pairs[4 * n + t] = {attention.out[0][n][2 * h], attention.out[0][n][2 * h + 1]};
    pairs[HEAD / 2 + t] = {attention.base[0][h], sum};
  }
}

// Merge the warps' results, and then the items'. `partials` is this item's and `out` this row's, from the
// group's first head on.
DEVICE void merge_results(const u8* rings, DecodeItem item, int heads, int group, float4* partials, u32* counter,
                          uint2* out) {
  constexpr int QUADS = HEAD / 4;
  for (int i = threadIdx.x; i < group * QUADS; i += THREADS) {
    const int head = i / QUADS * (PARTIAL / 4), quad = i % QUADS;
    Partial partial;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float4* result = reinterpret_cast<const float4*>(rings + warp * RING_BYTES) + head;
      partial.merge(result[quad], result[QUADS]);
    }
    if (item.splits == 1) {
      out[i] = partial.finished();
    } else {
      partials[head + quad] = partial.out;
      if (quad == 0) partials[head + QUADS] = {partial.base, partial.sum, 0, 0};
    }
  }
  if (item.splits == 1 || !last_to_arrive(counter, item.splits)) return;

  for (int i = threadIdx.x; i < group * QUADS; i += THREADS) {
    Partial partial;
#pragma unroll 8
    for (int split = 0; split < item.splits; ++split) {
      const float4* result = partials + ((split - item.split) * heads + i / QUADS) * (PARTIAL / 4);
      partial.merge(load_coherent(result + i % QUADS), load_coherent(result + QUADS));
    }
    out[i] = partial.finished();
  }
}

KERNEL(THREADS) attention_decode(const Counts* counts, const DecodeItem* items, const int* pages, int slot_pages,
                                 const half* qkv, const float* rope, int heads, int kv_heads, half* cache,
                                 half* out, float* partials, u32* counters) {
  extern __shared__ __align__(128) u8 shared[];
  const int kv_head = blockIdx.x, index = blockIdx.y, group = heads / kv_heads, warp = uniform_warp_id();
  // Short attention is all latency, so loads go out as early as they can. No live item is negative: that half
  // of the test only makes the compiler read the item beside the count, and not after it.
  const DecodeItem item = items[index];
  if ((index >= counts->decode_items) | ((item.row | item.stop_page) < 0)) return;
  const half* projected = qkv + size_t(item.row) * (heads + 2 * kv_heads) * HEAD;
  const auto keys = [&](int page) { return page_keys(cache, pages[item.slot * slot_pages + page], kv_head, kv_heads); };
  const auto written = [&](int page) { return item.position + 1 - page * PAGE_TOKENS - warp * KEYS; };

  // The one warp that will read the new token stores it, just before it fetches that page.
  u8* ring = shared + QUERY_BYTES + warp * RING_BYTES;
  const auto fetch = [&](int page, int stage) {
    if (page < item.stop_page && written(page) > 0) {
      if (written(page) <= KEYS) {
        if (lane_id() < ROPE_THREADS)
          append_head(keys(page), projected + (heads + kv_head) * HEAD, kv_heads, rope, item.position, lane_id());
        __threadfence();  // the copy reads L2
        __syncwarp();
      }
      fetch_keys<KEYS, 32>(ring + stage * STAGE_BYTES, keys(page) + warp * KEYS * HEAD, written(page), lane_id());
    }
    commit_copies();
  };

  const int head = threadIdx.x / ROPE_THREADS, part = threadIdx.x % ROPE_THREADS;
  ChunkPair query = {};  // the tile's spare rows are zeros
  Turns turns = {};
  if (head < group) {
    query = load_chunks(projected + (kv_head * group + head) * HEAD, part);
    turns = load_turns(rope, item.position, part);
  }
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(item.first_page + stage, stage);
  if (head < 16) store_query(shared, head, part, rotate(query, turns));
  __syncthreads();

  Attention<1> attention;
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int page = item.first_page; page < item.stop_page && written(page) > 0; ++page) {
    wait_copies<STAGES - 2>();
    __syncwarp();
    fetch(page + STAGES - 1, free_stage);
    const u8* tile = ring + stage * STAGE_BYTES;
    const int visible = written(page);
    attention.add<KEYS>(shared, tile, tile + KEYS * HEAD_BYTES, visible < KEYS, [&](int, int) { return visible; });
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  __syncwarp();
  leave_result(reinterpret_cast<float*>(ring), attention, group);
  __syncthreads();
  const int first_head = kv_head * group;
  merge_results(shared + QUERY_BYTES, item, heads, group,
                reinterpret_cast<float4*>(partials + (index * heads + first_head) * PARTIAL),
                counters + (index - item.split) * kv_heads + kv_head,
                reinterpret_cast<uint2*>(out + (size_t(item.row) * heads + first_head) * HEAD));
}
