// QK norm, RoPE, KV append and attention for spans of up to 16 tokens. Bound by reading each key and value once: the
// span's tokens times the query heads that share a KV head are the rows of an mma tile. Layouts are in kv_cache.cuh
// and splits.cuh.
//
//   out  half  [rows][heads][SIZE]
//
// Work:   the grid is (KV heads, items), and a work item is 16 queries and a run of pages. Each warp takes 16 tokens
//         of every page, and dequantizes packed ones in its registers. The warps' results merge in order, and then
//         the items'.
// Window: a query sees itself and the `window` - 1 keys before it. The items cover only the pages that it reaches.
// Shared: the queries, then a ring of STAGES pages, which at the end holds the results to merge.
// Early:  before the wait it reads the host's `counts`, `items` and `rope_starts`, and page ids for hints.
// Needs:  heads / kv_heads <= 16.
#include "attention/attention.cuh"
#include "attention/splits.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = PAGE_TOKENS / WARPS;
constexpr int QUERIES = 16, QUERY_BYTES = QUERIES * HEAD_BYTES, QUADS = HEAD / 4;
// A result is [queries][PARTIAL], whose padding keeps the warps' stores free of bank conflicts.
constexpr int PARTIAL_QUADS = PARTIAL / 4, RESULTS_BYTES = WARPS * QUERIES * PARTIAL * 4;
constexpr int RING_BYTES = STAGES * STAGE_BYTES > RESULTS_BYTES ? STAGES * STAGE_BYTES : RESULTS_BYTES;
constexpr int HEAD_LANES = QUADS < 32 ? QUADS : 32, OWN_QUADS = QUADS / HEAD_LANES;  // of a head being merged
constexpr int MAX_TOKENS = 16;

// Where a query's head goes, and its gate or null.
struct Output {
  uint2* head;
  const half2* gate;
  int index;  // of the head
};

// A lane's channels of a head, over some of the keys.
struct Partial {
  float out[4 * OWN_QUADS] = {};
  float base = NO_SCORE, sum = 0;

  // Merge `count` results, `stride` apart. The base comes first, so that no weight depends on the one before.
  DEVICE Partial(const float4* results, int stride, int count, int quad) {
#pragma unroll 4
    for (int part = 0; part < count; ++part) base = fmaxf(base, results[part * stride + QUADS].x);
#pragma unroll 4
    for (int part = 0; part < count; ++part) {
      const float4* result = results + part * stride;
      const float weight = fast_exp2(result[QUADS].x - base);
      sum = fmaf(result[QUADS].y, weight, sum);
#pragma unroll
      for (int i = 0; i < OWN_QUADS && !is_idle(quad / 4); ++i) {
        const float4 more = result[quad + i * HEAD_LANES];
        float* x = out + 4 * i;
        x[0] = fmaf(more.x, weight, x[0]), x[1] = fmaf(more.y, weight, x[1]);
        x[2] = fmaf(more.z, weight, x[2]), x[3] = fmaf(more.w, weight, x[3]);
      }
    }
  }

  DEVICE void publish(float4* result, int quad) const {
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      result[quad + i * HEAD_LANES] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    if (quad < 2) result[QUADS + quad] = {base, sum, 0, 0};  // twice, to fill the sector
  }

  // The whole warp must call it.
  DEVICE void finish(Output to, int quad, const KvHead& kv, const float* sinks, bool live) {
    const float scale = inverse_total(sum, base, sinks, to.index);
#pragma unroll
    for (int i = 0; i < 4 * OWN_QUADS; ++i) out[i] *= scale;
    from_cache_basis<HEAD_LANES, 4>(out, kv);
    if (!live || is_idle(quad / 4)) return;
    if (to.gate)
#pragma unroll
      for (int i = 0; i < 2 * OWN_QUADS; ++i) apply_gate(out + 2 * i, to.gate[2 * (quad + i / 2 * HEAD_LANES) + i % 2]);
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      to.head[quad + i * HEAD_LANES] = {pack(out[4 * i], out[4 * i + 1]), pack(out[4 * i + 2], out[4 * i + 3])};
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
    for (int n = 0; n < SIZE / 8; ++n) pairs[4 * n + t] = {attention.out[0][n][2 * h], attention.out[0][n][2 * h + 1]};
    pairs[HEAD / 2 + t] = {attention.base[0][h], sum};
  }
}

// Merge the warps' results, and then the items'. A node of the merge has as many children as the ring holds, and
// copies them there all at once, in one trip to L2. out(query) is a query's Output.
template <class Out>
DEVICE void merge_results(float4* ring, DecodeItem item, const KvHead& kv, int queries, float4* partials,
                          u32* counters, const float* sinks, Out out) {
  const int quad = threadIdx.x % HEAD_LANES, result_quads = queries * PARTIAL_QUADS;
  int results = WARPS;  // in the ring
  // Warps stay whole for the sake of `finish`, so spare lanes repeat the last query.
  const auto for_queries = [&](auto use) {
#pragma unroll 1
    for (int first = warp_id() * 32 / HEAD_LANES; first < queries; first += THREADS / HEAD_LANES) {
      const int own = first + lane_id() / HEAD_LANES, query = min(own, queries - 1);
      use(Partial(ring + query * PARTIAL_QUADS, result_quads, results, quad), query, own < queries);
    }
  };
  const auto publish = [&](int index) {
    for_queries([&](Partial partial, int query, bool live) {
      if (live) partial.publish(partials + (index * QUERIES + query) * PARTIAL_QUADS, quad);
    });
  };
  const auto gather = [&](int first, int stride, int count) {
#pragma unroll 1
    for (int i = threadIdx.x; i < result_quads; i += THREADS)
#pragma unroll 8
      for (int child = 0; child < count; ++child)
        copy_async(ring + child * result_quads + i, partials + (first + child * stride) * QUERIES * PARTIAL_QUADS + i);
    commit_copies();
    wait_copies<0>();
    __syncthreads();
    results = count;
  };
  if (!merge_splits(item, RING_BYTES / 16 / result_quads, counters, publish, gather)) return;
  for_queries([&](Partial partial, int query, bool live) { partial.finish(out(query), quad, kv, sinks, live); });
}

// Store those of the span's tokens that lie in the item's pages. The last warps go first, as the first ones have
// the queries to make. Items with other queries of the span store the same bytes, so none waits for another.
DEVICE void append_span(DecodeItem item, const KvHead& kv, const half* projected, int heads, int row_heads,
                        HeadNorm norm, const float* rope, int warp) {
#pragma unroll 1
  for (int pass = 0; pass < MAX_TOKENS; pass += THREADS / APPEND_THREADS) {
    const int first = pass + (WARPS - 1 - warp) * (32 / APPEND_THREADS), own = first + lane_id() / APPEND_THREADS;
    if (first >= item.tokens || item.position / PAGE_TOKENS >= item.stop_page) return;
    const int token = min(own, item.tokens - 1), page = (item.position + token) / PAGE_TOKENS;
    append(kv, projected + token * row_heads * SIZE, heads, row_heads, norm, rope, item.position + token,
           own == token && page >= item.first_page && page < item.stop_page);
    __threadfence();  // the copy reads L2
  }
}

// Prefetch into L2 what the block needs first. The page ids are read again after the wait, so a stale one does no harm.
// `rope` is null where the slot's row of it is not yet known.
DEVICE void prefetch_first_pages(DecodeItem item, const KvHead& kv, const float* rope) {
  if (rope && threadIdx.x < (SIZE + 31) / 32) prefetch(rope + size_t(item.position) * SIZE + 32 * threadIdx.x);
  const int page = item.first_page + warp_id();
  if (warp_id() >= STAGES - 1 || page >= item.stop_page) return;
  const u8* record = kv.pool + (size_t(load_coherent(kv.pages + page)) * kv.kv_heads + kv.kv_head) * RECORD_BYTES;
#pragma unroll
  for (int i = 0; i < RECORD_BYTES; i += 32 * 128)
    if (i + lane_id() * 128 < RECORD_BYTES) prefetch(record + i + lane_id() * 128);
}

KERNEL(THREADS) attention_decode(const Counts* counts, const DecodeItem* items, const int* pages, int slot_pages,
                                 const half* qkv, const float* gains, float epsilon, int gain_rows, const float* rope,
                                 const int* rope_starts, int heads, int kv_heads, int row_heads, u8* pool,
                                 const float* scales, const fp16* centres, float factor, float beta, int span,
                                 const float* sinks, int window, half* out, float* partials, u32* counters) {
  extern __shared__ __align__(128) u8 shared[];
  u8* ring = shared + QUERY_BYTES;
  const int kv_head = blockIdx.x, index = blockIdx.y, group = heads / kv_heads, warp = uniform_warp_id();
  // Short attention is all latency, so loads go out as early as they can. No live item is negative: that half
  // of the test only makes the compiler read the item beside the count, and not after it.
  const DecodeItem item = items[index];
  const bool spare = (index >= counts->decode_items) | ((item.row | item.stop_page) < 0);
  const KvHead kv = {pool, scales, centres, pages + item.slot * slot_pages, kv_head, kv_heads, slot_pages};
  if (OVERLAP && !spare) prefetch_first_pages(item, kv, rope_starts ? nullptr : rope);
  wait_for_inputs();
  if (spare) return;
  rope = slot_rope(rope, rope_starts, item.slot);
  if (item.stop_page - item.first_page < STAGES) let_next_start();
  const half* projected = qkv + size_t(item.row) * row_heads * SIZE;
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
    return load_slice(projected + (token(query) * row_heads + head(query)) * SIZE, part);
  };
  const HeadNorm norm = {gains, epsilon, gain_rows};
  const auto make_query = [&](int first, Slice x) {
    if (warp * 32 < (queries - first) * HEAD_THREADS) {
      const int position = item.position + token(min(first + own, queries - 1));
      x = QueryScale{factor, beta, span}.scaled(rotate(norm.of_query(x, part), rope, position, part), position);
      to_cache_basis(x, kv, QUERY, part);
    }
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
  if (row_heads > heads) append_span(item, kv, projected, heads, row_heads, norm, rope, warp);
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
  store_result(reinterpret_cast<float*>(ring) + warp * queries * PARTIAL, attention, queries);
  __syncthreads();
  const auto out_of = [&](int query) {
    const int row = item.row + token(query);
    return Output{reinterpret_cast<uint2*>(out + (size_t(row) * heads + head(query)) * SIZE),
                  gate_of(qkv, row, head(query), heads, kv_heads, row_heads), head(query)};
  };
  merge_results(reinterpret_cast<float4*>(ring), item, kv, queries, reinterpret_cast<float4*>(partials), counters,
                sinks, out_of);
}
