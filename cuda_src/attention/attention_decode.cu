// RoPE, KV append and attention for spans of up to 8 tokens. Bound by reading each key and value once: the span's
// tokens times the query heads that share a KV head are the rows of an mma tile. Layouts are in kv_cache.cuh.
//
//   out       half  [rows][heads][HEAD]
//   partials  f32   [items][kv_heads][QUERIES][PARTIAL]   only for items that are split
//   counters  u32   [items][kv_heads]
//
// Work:   split-KV, as in Flash-Decoding (Dao et al., 2023). The grid is (KV heads, items), and a work item is 16
//         queries and a run of pages. Each warp takes 16 tokens of every page, and dequantizes packed ones in its
//         registers. The warps' results merge in order, and so do the items', in a request's last block to finish.
// Window: a query sees itself and the `window` - 1 keys before it. The items cover only the pages that it reaches.
// Shared: the queries, then a ring of STAGES pages, where the warps leave their results at the end.
// Early:  before the wait it reads the host's `counts` and `items`, and page ids for hints.
// Needs:  heads / kv_heads <= 16.
#include "attention/attention.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = PAGE_TOKENS / WARPS;
constexpr int QUERIES = 16, QUERY_BYTES = QUERIES * HEAD_BYTES, QUADS = HEAD / 4;
constexpr int PARTIAL = HEAD + 8;  // a head's undivided output, its base and sum, and padding against bank conflicts
constexpr int RESULT_BYTES = QUERIES * PARTIAL * 4;
constexpr int HEAD_LANES = QUADS < 32 ? QUADS : 32, OWN_QUADS = QUADS / HEAD_LANES;  // of a head being merged
constexpr int MAX_TOKENS = 8;

// A lane's channels of a head, over some of the keys. With no keys it is zero, and merging it changes nothing.
struct Partial {
  float out[4 * OWN_QUADS] = {};
  float base = NO_SCORE, sum = 0;

  // load(i) gives the other's quad i, and its base and sum at QUADS.
  template <class Load>
  DEVICE void merge(int quad, Load load) {
    const float4 statistics = load(QUADS);
    const float best = fmaxf(base, statistics.x), a = fast_exp2(base - best), b = fast_exp2(statistics.x - best);
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i) {
      const float4 more = load(quad + i * HEAD_LANES);
      float* x = out + 4 * i;
      x[0] = x[0] * a + more.x * b, x[1] = x[1] * a + more.y * b;
      x[2] = x[2] * a + more.z * b, x[3] = x[3] * a + more.w * b;
    }
    sum = sum * a + statistics.y * b;
    base = best;
  }

  DEVICE void publish(float4* result, int quad) const {
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      result[quad + i * HEAD_LANES] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    if (quad == 0) result[QUADS] = {base, sum, 0, 0};
  }

  // The whole warp must call it.
  DEVICE void finish(uint2* head, int quad, const KvHead& kv, bool live) {
    const float scale = 1 / sum;
#pragma unroll
    for (int i = 0; i < 4 * OWN_QUADS; ++i) out[i] *= scale;
    from_cache_basis<HEAD_LANES, 4>(out, kv);
    if (!live) return;
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      head[quad + i * HEAD_LANES] = {pack(out[4 * i], out[4 * i + 1]), pack(out[4 * i + 2], out[4 * i + 3])};
  }
};

DEVICE void store_result(float* result, const Attention<1>& attention, int queries) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int query = lane_id() / 4 + 8 * h, t = lane_id() % 4;
    const float sum = attention.total(0, h);
    if (query >= queries) continue;
    float2* pairs = reinterpret_cast<float2*>(result + query * PARTIAL);
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n) pairs[4 * n + t] = {attention.out[0][n][2 * h], attention.out[0][n][2 * h + 1]};
    pairs[HEAD / 2 + t] = {attention.base[0][h], sum};
  }
}

// Merge the warps' results, and then the items'. `partials` is this item's, and out(query) is where a query's
// head goes. Warps stay whole for the sake of `finish`, so spare lanes repeat the last query.
template <class Out>
DEVICE void merge_results(const u8* results, DecodeItem item, const KvHead& kv, int queries, float4* partials,
                          u32* counter, Out out) {
  const int quad = threadIdx.x % HEAD_LANES;
  const auto for_queries = [&](auto body) {
    for (int first = warp_id() * 32 / HEAD_LANES; first < queries; first += THREADS / HEAD_LANES) {
      const int query = first + lane_id() / HEAD_LANES;
      body(min(query, queries - 1), query < queries);
    }
  };

  for_queries([&](int query, bool live) {
    Partial partial;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float4* result = reinterpret_cast<const float4*>(results + warp * RESULT_BYTES) + query * (PARTIAL / 4);
      partial.merge(quad, [&](int i) { return result[i]; });
    }
    if (item.splits == 1) partial.finish(out(query), quad, kv, live);
    else if (live) partial.publish(partials + query * (PARTIAL / 4), quad);
  });
  if (item.splits == 1 || !last_to_arrive(counter, item.splits)) return;

  for_queries([&](int query, bool live) {
    Partial partial;
    // Several splits to a trip to L2. No test may stand between the loads, so spare ones read a sector and weigh 0.
    constexpr int AT_ONCE = 8 / OWN_QUADS;
#pragma unroll 1
    for (int first = 0; first < item.splits; first += AT_ONCE) {
#pragma unroll
      for (int step = 0; step < AT_ONCE; ++step) {
        const int split = min(first + step, item.splits - 1);
        const float4* result = partials + ((split - item.split) * kv.kv_heads * QUERIES + query) * (PARTIAL / 4);
        partial.merge(quad, [&](int i) {
          const bool spare = split < first + step;
          float4 loaded = load_coherent(result + (spare ? QUADS : i));
          if (i == QUADS && spare) loaded.x = -infinity();
          return loaded;
        });
      }
    }
    partial.finish(out(query), quad, kv, live);
  });
}

// Store those of the span's tokens that lie in the item's pages. The last warps go first, as the first ones have
// the queries to make. Items with other queries of the span store the same bytes, so none waits for another.
DEVICE void append_span(DecodeItem item, const KvHead& kv, const half* projected, int heads, const float* rope,
                        int warp) {
#pragma unroll 1
  for (int pass = 0; pass < MAX_TOKENS; pass += THREADS / APPEND_THREADS) {
    const int first = pass + (WARPS - 1 - warp) * (32 / APPEND_THREADS), own = first + lane_id() / APPEND_THREADS;
    if (first >= item.tokens || item.position / PAGE_TOKENS >= item.stop_page) return;
    const int token = min(own, item.tokens - 1), page = (item.position + token) / PAGE_TOKENS;
    append(kv, projected + token * (heads + 2 * kv.kv_heads) * HEAD, heads, rope, item.position + token,
           own == token && page >= item.first_page && page < item.stop_page);
    __threadfence();  // the copy reads L2
  }
}

// The host splits a request's pages once for all the layers. A sliding-window layer splits those in its window again.
DEVICE DecodeItem within_window(DecodeItem item, int window) {
  if (item.position < window) return item;
  const int first = (item.position + 1 - window) / PAGE_TOKENS;
  const int pages = ceil_div(item.position + item.tokens, PAGE_TOKENS) - first;
  item.first_page = first + pages * item.split / item.splits;
  item.stop_page = first + pages * (item.split + 1) / item.splits;
  return item;
}

// Prefetch into L2 what the block needs first. The page ids are read again after the wait, so a stale one does no harm.
DEVICE void prefetch_first_pages(DecodeItem item, const KvHead& kv, const float* rope) {
  if (threadIdx.x < HEAD / 32) prefetch(rope + size_t(item.position) * HEAD + 32 * threadIdx.x);
  const int page = item.first_page + warp_id();
  if (warp_id() >= STAGES - 1 || page >= item.stop_page) return;
  const u8* record = kv.pool + (size_t(load_coherent(kv.pages + page)) * kv.kv_heads + kv.kv_head) * RECORD_BYTES;
#pragma unroll
  for (int i = 0; i < RECORD_BYTES; i += 32 * 128)
    if (i + lane_id() * 128 < RECORD_BYTES) prefetch(record + i + lane_id() * 128);
}

KERNEL(THREADS) attention_decode(const Counts* counts, const DecodeItem* items, const int* pages, int slot_pages,
                                 const half* qkv, const float* rope, const int* rope_starts, int heads, int kv_heads,
                                 u8* pool, const float* scales, const fp16* centres, int window, half* out,
                                 float* partials, u32* counters) {
  extern __shared__ __align__(128) u8 shared[];
  u8* ring = shared + QUERY_BYTES;
  const int kv_head = blockIdx.x, index = blockIdx.y, group = heads / kv_heads, warp = uniform_warp_id();
  // Short attention is all latency, so loads go out as early as they can. No live item is negative: that half
  // of the test only makes the compiler read the item beside the count, and not after it.
  DecodeItem item = items[index];
  const bool spare = (index >= counts->decode_items) | ((item.row | item.stop_page) < 0);
  const KvHead kv = {pool, scales, centres, pages + item.slot * slot_pages, kv_head, kv_heads, slot_pages};
  if (!spare) item = within_window(item, window);
  if (OVERLAP && !spare) prefetch_first_pages(item, kv, rope);
  wait_for_inputs();
  if (spare) return;
  rope = slot_rope(rope, rope_starts, item.slot);
  if (item.stop_page - item.first_page < STAGES) let_next_start();
  const half* projected = qkv + size_t(item.row) * (heads + 2 * kv_heads) * HEAD;
  const auto written = [&](int page) { return item.position + item.tokens - page * PAGE_TOKENS; };
  const auto fetch = [&](int page, int stage) {
    if (page < item.stop_page) fetch_page<THREADS>(ring + stage * STAGE_BYTES, kv, page, written(page));
    else let_next_start();
    commit_copies();
  };

  const int queries = min(item.tokens * group - item.first_query, QUERIES);
  const auto token = [&](int query) { return (item.first_query + query) / group; };
  const auto head = [&](int query) { return kv_head * group + (item.first_query + query) % group; };

  const int own = threadIdx.x / HEAD_THREADS, part = threadIdx.x % HEAD_THREADS;
  const auto load_query = [&](int query) {  // the tile's spare rows are zeros
    if (query >= queries) return Slice{};
    return load_slice(projected + (token(query) * (heads + 2 * kv_heads) + head(query)) * HEAD, part);
  };
  const auto make_query = [&](int first, Slice x) {
    if (first + own < queries) x = rotate(x, rope, item.position + token(first + own), part);
    if (warp * 32 < (queries - first) * HEAD_THREADS) to_cache_basis(x, kv, QUERY, part);
    if (first + own < QUERIES) store_query(shared, first + own, part, x);
  };
  const Slice query = load_query(own);

  // The pages before the new tokens' load while those are stored and the queries are prepared.
  const int new_page = item.position / PAGE_TOKENS;
  int ahead = 0;
#pragma unroll 1
  for (; ahead < STAGES - 1 && item.first_page + ahead < new_page; ++ahead) fetch(item.first_page + ahead, ahead);
  make_query(0, query);
  if (constexpr int DONE = THREADS / HEAD_THREADS; DONE < QUERIES) make_query(DONE, load_query(DONE + own));
  append_span(item, kv, projected, heads, rope, warp);
  __syncthreads();
#pragma unroll 1
  for (; ahead < STAGES - 1; ++ahead) fetch(item.first_page + ahead, ahead);

  // How many of the last keys are ahead of each of the lane's two queries.
  const int hidden[2] = {max(item.tokens - 1 - token(lane_id() / 4), 0),
                         max(item.tokens - 1 - token(lane_id() / 4 + 8), 0)};
  Attention<1> attention;
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int page = item.first_page; page < item.stop_page; ++page) {
    if constexpr (STAGES > 1) wait_copies<STAGES - 2>();
    __syncthreads();  // every warp has left the page before, and in a ring, this one has landed
    fetch(page + STAGES - 1, free_stage);
    if constexpr (STAGES == 1) wait_copies<0>(), __syncthreads();
    if (const int visible = written(page) - warp * KEYS; visible > 0) {
      const PageReader reader(ring + stage * STAGE_BYTES, warp * KEYS, page, written(page));
      attention.add<KEYS>(shared, reader, visible - (item.tokens - 1) < KEYS || visible > window,
                          [&](int, int h, int key) { return u32(visible - hidden[h] - 1 - key) < u32(window); });
    }
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  __syncthreads();
  store_result(reinterpret_cast<float*>(ring + warp * RESULT_BYTES), attention, queries);
  __syncthreads();
  const auto out_of = [&](int query) {
    return reinterpret_cast<uint2*>(out + (size_t(item.row + token(query)) * heads + head(query)) * HEAD);
  };
  merge_results(ring, item, kv, queries,
                reinterpret_cast<float4*>(partials + (index * kv_heads + kv_head) * QUERIES * PARTIAL),
                counters + (index - item.split) * kv_heads + kv_head, out_of);
}
