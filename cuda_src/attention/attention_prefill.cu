// RoPE of the queries and causal attention over the pages, for spans of any length. Warps split the queries, as in
// FlashAttention-2 (Dao, 2023, arXiv:2307.08691). Bound by the tensor cores. kv_append has stored the step's keys.
// Layouts are in kv_cache.cuh.
//
//   out  half  [rows][heads][HEAD]
//
// Work:   the grid is (KV heads, items), and an item is 128 queries: neighbouring tokens times the heads that
//         share the KV head. The block reads a page at a time, and each warp takes WARP_TILES * 16 queries.
//         Every warp needs all of a packed page, so the block dequantizes it once, and not each warp for itself.
// Window: a query sees itself and the `window` - 1 keys before it. Pages behind that are not read. `group` is
//         heads / kv_heads, and `reach` window * group: as arguments they take no register.
// Shared: the queries, then two pages: both 16-bit, or one dequantized and one packed. Where that would not fit, the
//         build is COMPACT: an item takes two blocks, each with one page, which its warps dequantize themselves.
#include "attention/attention.cuh"

constexpr int QUERIES = COMPACT ? 64 : 128, WARP_QUERIES = 16 * WARP_TILES, THREADS = 32 * QUERIES / WARP_QUERIES;
constexpr int QUERY_BYTES = QUERIES * HEAD_BYTES;
// Scored at once: what the registers hold beside the output, what a PageReader decodes, or on a V100, what the
// instruction cache holds.
constexpr int KEYS = HEAD > 128 || (COMPACT && KV_BITS < 16) || TIER == 70 ? 16 : HEAD * WARP_TILES > 128 ? 32 : 64;

KERNEL(THREADS) attention_prefill(const Counts* counts, const PrefillItem* items, const int* pages, int slot_pages,
                                  const half* qkv, const float* rope, const int* rope_starts, int heads, int kv_heads,
                                  u8* pool, const float* scales, const fp16* centres, int group, int window, int reach,
                                  half* out) {
  extern __shared__ __align__(128) u8 shared[];
  wait_for_inputs();
  let_next_start();
  if (blockIdx.y >= counts->prefill_items) return;
  PrefillItem item = items[blockIdx.y];
  rope = slot_rope(rope, rope_starts, item.slot);
  const int kv_head = blockIdx.x;
  if (COMPACT && (item.first_query += blockIdx.z * QUERIES) >= item.tokens * group) return;
  // The tile's queries are numbered from 0. Those past the span act as its last token, and are not stored.
  const auto inside = [&](int query) { return item.first_query + query < item.tokens * group; };
  const auto token = [&](int query) { return min((item.first_query + query) / group, item.tokens - 1); };
  const auto head = [&](int query) { return kv_head * group + (item.first_query + query) % group; };
  const auto sees = [&](int query) { return item.start + token(query) + 1; };

  const int length = sees(QUERIES - 1), first_page = max(sees(0) - window, 0) / PAGE_TOKENS;
  const KvHead kv = {pool, scales, centres, pages + item.slot * slot_pages, kv_head, kv_heads, slot_pages};
  const auto stage = [&](int page) {
    return shared + QUERY_BYTES + (COMPACT ? 0 : KV_BITS == 16 ? page % 2 : 1) * TILE_BYTES;
  };
  const auto fetch = [&](int page) {
    fetch_page<THREADS>(stage(page), kv, page, length - page * PAGE_TOKENS);
    commit_copies();
  };
  fetch(first_page);

#pragma unroll 2
  for (int query = threadIdx.x / HEAD_THREADS; query < QUERIES; query += THREADS / HEAD_THREADS) {
    const int part = threadIdx.x % HEAD_THREADS;
    const half* projected = qkv + (size_t(item.row + token(query)) * (heads + 2 * kv_heads) + head(query)) * HEAD;
    Slice x = rotate(load_slice(projected, part), rope, item.start + token(query), part);
    to_cache_basis(x, kv, QUERY, part);
    store_query(shared, query, part, x);
  }

  const int first_query = uniform_warp_id() * WARP_QUERIES;
  const auto own_query = [&](int m, int h) { return first_query + 16 * m + 8 * h + lane_id() / 4; };
  const int all_see = sees(first_query), any_sees = inside(first_query) ? sees(first_query + WARP_QUERIES - 1) : 0;

  Attention<WARP_TILES> attention;
#pragma unroll 1
  for (int page = first_page; page * PAGE_TOKENS < length; ++page) {
    wait_copies<0>();
    __syncthreads();  // this page has landed, and every warp has left the one before
#if KV_BITS == 16 || COMPACT
    const u8* tile = stage(page);
#else
    u8* tile = shared + QUERY_BYTES;
    expand_page<THREADS>(tile, stage(page), page, length - page * PAGE_TOKENS);
    __syncthreads();
#endif
    const bool more = (page + 1) * PAGE_TOKENS < length;
    if (!COMPACT && more) fetch(page + 1);
#pragma unroll 1
    for (int key = page * PAGE_TOKENS; key < min((page + 1) * PAGE_TOKENS, any_sees); key += KEYS) {
      // With no division, whose results would stay in registers that the loop cannot spare.
      const auto visible = [&](int m, int h, int offset) {
        return u32(item.first_query + own_query(m, h) - (key + offset - item.start) * group) < u32(reach);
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

  item = *opaque(items + blockIdx.y);  // read again, so that the loop need not keep it
  if (COMPACT) item.first_query += blockIdx.z * QUERIES;
#pragma unroll
  for (int i = 0; i < 2 * WARP_TILES; ++i) {
    const int m = i / 2, h = i % 2, query = own_query(m, h), t = lane_id() % 4;
    const float scale = 1 / attention.total(m, h);
    // Rounded here. The assembler would fuse a plain product into the Hadamard's first sums, and not alike in each
    // copy of this loop, so a query's bits would depend on its position in the tile.
    float x[HEAD / 4];
#pragma unroll
    for (int j = 0; j < HEAD / 4; ++j) x[j] = __fmul_rn(attention.out[m][j / 2][2 * h + j % 2], scale);
    from_cache_basis<4, 2>(x, kv);
    if (!inside(query)) continue;
    half2* pairs = reinterpret_cast<half2*>(out + (size_t(item.row + token(query)) * heads + head(query)) * HEAD);
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n) pairs[4 * n + t] = pack(x[2 * n], x[2 * n + 1]);
  }
}
