// What the prefill kernels share: an item's queries and pages, and the way from a warp's sums to the output.
#pragma once
#include "attention/attention.cuh"
#include "attention/splits.cuh"

constexpr int ITEM_QUERIES = 128;
// A level of the merge costs about as much as reading three more partials, and then this many children are best.
constexpr int PREFILL_FAN_IN = 6;

// A block's queries, numbered from 0: neighbouring tokens times the `group` heads that share KV head blockIdx.x.
// Those past the span have its last position, and are not stored. An item of fewer QUERIES takes several blockIdx.z.
template <int QUERIES>
struct QueryTile {
  PrefillItem item;
  int group;

  DEVICE QueryTile(PrefillItem whole, int group) : item(whole), group(group) {
    if (QUERIES < ITEM_QUERIES) item.first_query += blockIdx.z * QUERIES;
  }

  DEVICE bool inside(int query) const { return item.first_query + query < item.tokens * group; }
  DEVICE int token(int query) const { return min((item.first_query + query) / group, item.tokens - 1); }
  DEVICE int head(int query) const { return blockIdx.x * group + (item.first_query + query) % group; }
  DEVICE int sees(int query) const { return item.start + token(query) + 1; }  // keys, were there no window

  // The block takes the keys from page `item.first_page` up to this one. There may be none.
  DEVICE int stop_key() const { return min(sees(QUERIES - 1), item.stop_page * PAGE_TOKENS); }

  // `reach` is window * group. With no division, whose results would stay in registers that a main loop cannot spare.
  DEVICE bool visible(int query, int key, int reach) const {
    return u32(item.first_query + query - (key - item.start) * group) < u32(reach);
  }

  // Norm, rotate and scale the queries, and call store(query, part, slice) for each thread's slices.
  template <int THREADS, class Store>
  DEVICE void make_queries(const half* qkv, int row_heads, const KvHead& kv, HeadNorm norm, QueryScale scale,
                           const float* rope, Store store) const {
#pragma unroll 2
    for (int query = threadIdx.x / HEAD_THREADS; query < QUERIES; query += THREADS / HEAD_THREADS) {
      const int part = threadIdx.x % HEAD_THREADS;
      Slice x = {};
      if (inside(query - lane_id() / HEAD_THREADS)) {  // the warp's first
        const half* row = qkv + size_t(item.row + token(query)) * row_heads * SIZE;
        x = norm.of_query(load_slice(row + head(query) * SIZE, part), part);
        x = scale.scaled(rotate(x, rope, item.start + token(query), part), item.start + token(query));
        to_cache_basis(x, kv, QUERY, part);
      }
      store(query, part, x);
    }
  }

  // Merge with the item's other splits, and write the output if this block is the last. Every thread must call it.
  // The warp has TILES tiles of 16 queries, from `first_query` on.
  template <int TILES, int CHANNELS>
  DEVICE void finish(Attention<TILES, CHANNELS>& attention, int first_query, const KvHead& kv, const half* qkv,
                     int heads, int row_heads, float* partials, u32* counters, const float* sinks, half* out) const {
    // A partial is float4 [QUERIES / 16][FRAGMENTS + 1][lane]: C fragments as they are, then the bases and sums.
    const auto own = [&](int index, int m) {
      return reinterpret_cast<float4*>(partials + (index * QUERIES + first_query + 16 * m) * PARTIAL) + lane_id();
    };
    const auto live = [&](int m) { return inside(first_query + 16 * m + lane_id() / 4); };
    const auto publish = [&](int index) {
#pragma unroll
      for (int m = 0; m < TILES; ++m)
        if (live(m)) store_partial(own(index, m), attention, m);
    };
    const auto gather = [&](int first, int stride, int count) {
      attention = {};
#pragma unroll 1
      for (int child = 0; child < count; ++child)
#pragma unroll
        for (int m = 0; m < TILES; ++m)
          if (live(m)) add_partial(attention, m, own(first + child * stride, m));
    };
    if (!merge_splits(item, PREFILL_FAN_IN, counters, publish, gather)) return;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      write_head(attention, i / 2, i % 2, first_query + 8 * i + lane_id() / 4, kv, qkv, heads, row_heads, sinks, out);
  }

 private:
  static constexpr int FRAGMENTS = SIZE / 8;

  template <int TILES, int CHANNELS>
  static DEVICE void store_partial(float4* partial, const Attention<TILES, CHANNELS>& attention, int m) {
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
      const float* c = attention.out[m][n];
      partial[32 * n] = {c[0], c[1], c[2], c[3]};
    }
    partial[32 * FRAGMENTS] = {attention.base[m][0], attention.base[m][1], attention.sum[m][0], attention.sum[m][1]};
  }

  template <int TILES, int CHANNELS>
  static DEVICE void add_partial(Attention<TILES, CHANNELS>& attention, int m, const float4* partial) {
    const float4 statistics = load_coherent(partial + 32 * FRAGMENTS);
    float kept[2], added[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float base = h ? statistics.y : statistics.x, best = fmaxf(attention.base[m][h], base);
      kept[h] = fast_exp2(attention.base[m][h] - best), added[h] = fast_exp2(base - best);
      attention.base[m][h] = best;
      attention.sum[m][h] = fmaf(attention.sum[m][h], kept[h], (h ? statistics.w : statistics.z) * added[h]);
    }
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
      const float4 more = load_coherent(partial + 32 * n);
      float* c = attention.out[m][n];
      c[0] = fmaf(c[0], kept[0], more.x * added[0]), c[1] = fmaf(c[1], kept[0], more.y * added[0]);
      c[2] = fmaf(c[2], kept[1], more.z * added[1]), c[3] = fmaf(c[3], kept[1], more.w * added[1]);
    }
  }

  template <int TILES, int CHANNELS>
  DEVICE void write_head(const Attention<TILES, CHANNELS>& attention, int m, int h, int query, const KvHead& kv,
                         const half* qkv, int heads, int row_heads, const float* sinks, half* out) const {
    const float scale = inverse_total(attention.total(m, h), attention.base[m][h], sinks, head(query));
    // Rounded here. The assembler would fuse a plain product into the Hadamard's first sums, and not alike in each
    // copy of this function, so a query's bits would depend on its position in the tile.
    float x[SIZE / 4];
#pragma unroll
    for (int j = 0; j < SIZE / 4; ++j) x[j] = __fmul_rn(attention.out[m][j / 2][2 * h + j % 2], scale);
    from_cache_basis<4, 2>(x, kv);
    if (!inside(query)) return;
    const int row = item.row + token(query);
    if (const half2* gate = gate_of(qkv, row, head(query), heads, kv.kv_heads, row_heads))
#pragma unroll
      for (int n = 0; n < FRAGMENTS; ++n) apply_gate(x + 2 * n, gate[4 * n + lane_id() % 4]);
    half2* pairs = reinterpret_cast<half2*>(out + (size_t(row) * heads + head(query)) * SIZE);
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) pairs[4 * n + lane_id() % 4] = pack(x[2 * n], x[2 * n + 1]);
  }
};
