// QK norm and RoPE of the queries, and causal attention over the pages, for spans of any length. Warps split the
// queries, as in FlashAttention-2 (Dao, 2023, arXiv:2307.08691). Bound by the tensor cores. kv_append has stored the
// step's keys. Layouts are in kv_cache.cuh and splits.cuh.
//
//   out  half  [rows][heads][SIZE]
//
// Work:   the grid is (KV heads, items), and an item is 128 queries and a run of pages (prefill.cuh). The block reads
//         a page at a time, and each warp takes WARP_TILES * 16 queries. Every warp needs all of a packed page, so the
//         block dequantizes it once, and not each warp for itself.
// Window: a query sees itself and the `window` - 1 keys before it. No item has a page behind that. `group` is
//         heads / kv_heads, and `reach` window * group: as arguments they take no register.
// Shared: the queries, then two pages: both 16-bit, or one dequantized and one packed. Where that would not fit, the
//         build is COMPACT: an item takes two blocks, each with one page, which its warps dequantize themselves.
#include "attention/prefill.cuh"

constexpr int QUERIES = COMPACT ? ITEM_QUERIES / 2 : ITEM_QUERIES, QUERY_BYTES = QUERIES * HEAD_BYTES;
constexpr int WARP_QUERIES = 16 * WARP_TILES, THREADS = 32 * QUERIES / WARP_QUERIES;
// Scored at once: what the registers hold beside the output, what a PageReader decodes, or on a V100, what the
// instruction cache holds.
constexpr int KEYS = HEAD > 128 || (COMPACT && KV_BITS < 16) || TIER == 70 ? 16 : HEAD * WARP_TILES > 128 ? 32 : 64;

KERNEL(THREADS) attention_prefill(const Counts* counts, const PrefillItem* items, const int* pages, int slot_pages,
                                  const half* qkv, const float* gains, float epsilon, const float* rope,
                                  const int* rope_starts, int heads, int kv_heads, int row_heads, u8* pool,
                                  const float* scales, const fp16* centres, float factor, float beta, int span,
                                  const float* sinks, int group, int window, int reach, half* out, float* partials,
                                  u32* counters) {
  extern __shared__ __align__(128) u8 shared[];
  wait_for_inputs();
  let_next_start();
  if (blockIdx.y >= counts->prefill_items) return;
  const QueryTile<QUERIES> queries(items[blockIdx.y], group);
  if (COMPACT && !queries.inside(0)) return;
  const int slot = queries.item.slot, first_page = queries.item.first_page, length = queries.stop_key();
  const KvHead kv = {pool, scales, centres, pages + slot * slot_pages, int(blockIdx.x), kv_heads, slot_pages};
  const auto stage = [&](int page) {
    return shared + QUERY_BYTES + (COMPACT ? 0 : KV_BITS == 16 ? page % 2 : 1) * TILE_BYTES;
  };
  const auto fetch = [&](int page) {
    fetch_page<THREADS>(stage(page), kv, page, length - page * PAGE_TOKENS);
    commit_copies();
  };
  if (first_page * PAGE_TOKENS < length) fetch(first_page);
  queries.make_queries<THREADS>(qkv, row_heads, kv, {gains, epsilon}, {factor, beta, span},
                                slot_rope(rope, rope_starts, slot),
                                [&](int query, int part, const Slice& x) { store_query(shared, query, part, x); });

  const int first_query = uniform_warp_id() * WARP_QUERIES, all_see = queries.sees(first_query);
  const int any_sees = queries.inside(first_query) ? queries.sees(first_query + WARP_QUERIES - 1) : 0;

  Attention<WARP_TILES> attention;
#pragma unroll 1
  for (int page = first_page; page * PAGE_TOKENS < length; ++page) {
    wait_copies<0>();
    __syncthreads();  // this page has landed, and every warp has left the one before
#if KV_BITS == 16 || COMPACT
    const u8* tile = stage(page);
#else
    u8* tile = shared + QUERY_BYTES;
    expand_page<THREADS>(tile, TILE_BYTES / 2, stage(page), page, length - page * PAGE_TOKENS);
    __syncthreads();
#endif
    const bool more = (page + 1) * PAGE_TOKENS < length;
    if (!COMPACT && more) fetch(page + 1);
#pragma unroll 1
    for (int key = page * PAGE_TOKENS; key < min((page + 1) * PAGE_TOKENS, any_sees); key += KEYS) {
      const auto visible = [&](int m, int h, int offset) {
        return queries.visible(first_query + 16 * m + 8 * h + lane_id() / 4, key + offset, reach);
      };
#if COMPACT
      const PageReader reader(tile, key % PAGE_TOKENS, page, length - page * PAGE_TOKENS);
#else
      const TileReader reader(tile, key % PAGE_TOKENS);
#endif
      const bool masked = key + KEYS > all_see || key + window < any_sees;
      attention.add<KEYS>(shared + first_query * HEAD_BYTES, reader, masked, visible);
    }
    if (COMPACT && more) __syncthreads(), fetch(page + 1);
  }

  // The item and the warp's queries are found again, so that the loop need not keep them.
  QueryTile<QUERIES>(*opaque(items + blockIdx.y), group)
      .finish(attention, warp_id() * WARP_QUERIES, kv, qkv, heads, row_heads, partials, counters, sinks, out);
}
