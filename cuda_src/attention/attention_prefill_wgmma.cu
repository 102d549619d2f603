// attention_prefill.cu on Hopper's warpgroup products, with the softmax hidden behind them, as in FlashAttention-3
// (Shah et al., 2024, arXiv:2407.08608). It takes the same arguments, grid and items. Bound by the tensor cores.
//
// Work:   each of two warpgroups keeps 64 queries in registers. In a turn it starts this turn's scores and the last
//         turn's P * V, and does the softmax while P * V runs. One warpgroup meets the turn's barrier before it starts
//         its products, and the other after. So they run half a turn apart, and one's products cover the other's
//         softmax too.
//         P * V takes whole panels, and the sums past a NARROW head's end are dropped.
// Shared: see wgmma_rings.cuh.
// Needs:  HEAD <= 128, or the queries and sums would not fit the registers.
#include "attention/prefill.cuh"
#include "attention/wgmma_rings.cuh"

constexpr int WARP_QUERIES = 16, THREADS = 32 * ITEM_QUERIES / WARP_QUERIES;
static_assert(HEAD <= 128 && ITEM_QUERIES * HEAD_BYTES <= 2 * TURN_BYTES, "the queries fit");

// A warp's part in the steps of a turn.
struct Pipeline {
  Attention<1, HEAD>& attention;
  half2 q[SIZE / 16][4];
  float scores[1][TURN_KEYS / 8][4] = {};  // and then, in place, the weights
  half2 p[TURN_KEYS / 16][4];              // the weights of the turn before
  bool raised;                             // whether the softmax moved a base, so that the output must shrink
  float shrinks[2] = {};

  DEVICE Pipeline(Attention<1, HEAD>& attention, const u8* queries) : attention(attention) {
#pragma unroll
    for (int step = 0; step < SIZE / 16; ++step) read_queries(q[step], queries, step);
  }

  // scores = Q * K^T. A panel holds four steps along the head.
  DEVICE void start_scores(const u8* keys) {
    const auto b = describe<8 * HEAD_BYTES>(keys);
    wgmma_fence(scores, q);
#pragma unroll
    for (int step = 0; step < SIZE / 16; ++step)
      wgmma<TILE_BF16>(scores[0], q[step], b + (step / 4 * TILE_PANEL_BYTES + step % 4 * 32), step > 0);
    wgmma_commit();
  }

  // out += P * V
  DEVICE void start_values(const u8* values) {
    const auto b = describe_transposed<8 * HEAD_BYTES>(values, TILE_PANEL_BYTES);
    wgmma_fence(attention.out, p);
#pragma unroll
    for (int step = 0; step < TURN_KEYS / 16; ++step)
      wgmma<TILE_BF16>(attention.out[0], p[step], b + step * 16 * HEAD_BYTES);
    wgmma_commit();
  }

  // It touches neither P nor the output, so P * V may still be running.
  DEVICE void softmax() {
    raised = false;
    attention.softmax(scores, [&](int, int h, float shrink) { raised = true, shrinks[h] = shrink; });
    pin(scores);
  }

  // A branch must lie between the softmax and this wait. The assembler would move the wait up, and lose the overlap.
  DEVICE void end_turn() {
    wgmma_wait<0>(attention.out, scores);
    if (raised) attention.shrink_out(0, 0, shrinks[0]), attention.shrink_out(0, 1, shrinks[1]);
#pragma unroll
    for (int step = 0; step < TURN_KEYS / 16; ++step) pack_weights(p[step], scores[0], 2 * step);
  }
};

// Attend to all the rings' keys. A warp with no query inside the span still takes part, as its warpgroup needs it.
DEVICE void attend(Attention<1, HEAD>& attention, const Rings<THREADS>& rings, const QueryTile<ITEM_QUERIES>& queries,
                   int first_query, int window, int reach) {
  Pipeline pipeline(attention, rings.queries() + first_query * HEAD_BYTES);
  const bool leads = first_query < ITEM_QUERIES / 2;
  const int all_see = min(queries.sees(first_query), rings.stop_key);
  const int any_sees = queries.sees(first_query + WARP_QUERIES - 1);

  const auto start_turn = [&](int turn, bool first) {
    rings.release();
    if (!leads) __barrier_sync(0);  // unlike __syncthreads, this one may be met at different instructions
    pipeline.start_scores(rings.keys(turn));
    if (!first) pipeline.start_values(rings.values(turn - 1));
    if (leads) __barrier_sync(0);
    rings.refill(turn);

    if (first) wgmma_wait<0>(pipeline.scores);
    else wgmma_wait<1>(pipeline.scores);
    const int key = rings.first_key(turn);
    const auto visible = [&](int, int h, int offset) {
      return queries.visible(first_query + 8 * h + lane_id() / 4, key + offset, reach) && offset < rings.stop_key - key;
    };
    if (key + TURN_KEYS > all_see || key + window < any_sees) attention.mask(pipeline.scores, visible);
    pipeline.softmax();
  };

  start_turn(0, true);
  int turn = 1;
#pragma unroll 1
  for (; rings.has(turn); ++turn) {
    pipeline.end_turn();
    start_turn(turn, false);
  }
  pipeline.end_turn();
  pipeline.start_values(rings.values(turn - 1));
  wgmma_wait<0>(attention.out);
}

KERNEL(THREADS) attention_prefill_wgmma(const Counts* counts, const PrefillItem* items, const int* pages,
                                        int slot_pages, const half* qkv, const float* gains, float epsilon,
                                        const float* rope, const int* rope_starts, int heads, int kv_heads,
                                        int row_heads, u8* pool, const float* scales, const fp16* centres, float factor,
                                        float beta, int span, const float* sinks, int group, int window, int reach,
                                        half* out, float* partials, u32* counters) {
  extern __shared__ __align__(PANEL_ALIGNMENT) u8 shared[];
  wait_for_inputs();
  let_next_start();
  if (blockIdx.y >= counts->prefill_items) return;
  const QueryTile<ITEM_QUERIES> queries(items[blockIdx.y], group);
  const int slot = queries.item.slot, first_query = uniform_warp_id() * WARP_QUERIES;
  const KvHead kv = {pool, scales, centres, pages + slot * slot_pages, int(blockIdx.x), kv_heads, slot_pages};
  const Rings<THREADS> rings = {shared, kv, queries.item.first_page, queries.stop_key()};

  Attention<1, HEAD> attention;
  if (rings.has(0)) {
    rings.start();
    queries.make_queries<THREADS>(
        qkv, row_heads, kv, {gains, epsilon}, {factor, beta, span}, slot_rope(rope, rope_starts, slot),
        [&](int query, int part, const Slice& x) { store_query(rings.queries(), query, part, x); });
    rings.wait_for_first();
    attend(attention, rings, queries, first_query, window, reach);
  }
  // The item is read again, so that the loop need not keep it.
  QueryTile<ITEM_QUERIES>(*opaque(items + blockIdx.y), group)
      .finish(attention, first_query, kv, qkv, heads, row_heads, partials, counters, sinks, out);
}
