// Causal attention over heads of 512, for decode and prefill items alike. With LATENT it is latent attention in its
// absorbed form, and one copy of a latent serves both products. Decode is bound by reading the cache once, and prefill
// by the tensor cores. wide_prepare.cu comes before it, and wide_merge.cu after. Layouts are in wide.cuh.
//
//   q    half  [rows][heads][q_width]   with LATENT: each head ends in the TURNED channels, not yet turned
//   out  is written by an item that is not split, in the cache's basis and TILE_BF16. Others write `partials`.
//
// Work:   the grid is (KV heads, items). Each warp takes 64 channels of every key, value and query, and keeps its part
//         of the queries and the output in registers. The products are transposed, K Q^T and V^T P^T, so queries come
//         in tiles of 8, and a pair of tiles that has none costs nothing. For each 16 keys, the warps leave their parts
//         of the scores in shared memory. Warp w adds up those of tile w, in order, and hands back their weights.
// Shared: a `Room`.
// Early:  before the wait it reads the host's `counts` and items, and a page id for a hint.
#include "attention/wide_stage.cuh"

constexpr int TILES = QUERIES / 8, SHARED_BYTES = 99 << 10;
static_assert(TILES == WARPS, "each warp has one tile's softmax");

struct Exchange {
  float4 scores[WARPS][TILES][32];                 // C fragments. At the end, a warp drains through its own.
  half2 weights[TILES][KEYS * 4];                  // [key][query]
  uint4 turned_queries[LATENT ? 2 * THREADS : 1];  // B fragments, for which the registers have no room
  float shrinks[QUERIES];                          // for the output, where a base was raised
};
constexpr int STAGES = (SHARED_BYTES - sizeof(Exchange)) / WIDE_STAGE_BYTES;
struct Room {
  u8 ring[STAGES][WIDE_STAGE_BYTES];
  Exchange exchange;
};
static_assert(STAGES >= 2, "one stage loads while another is read");

// The online softmax of a tile, as in attention.cuh. A lane has keys g and g + 8 of queries 2t + h, for h = 0 and 1.
struct Softmax {
  int sees[2];
  float base[2] = {NO_SCORE, NO_SCORE}, sum[2] = {};

  template <class Combine>
  static DEVICE float over_keys(float x, Combine combine) {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) x = combine(x, shuffle_xor(x, mask));
    return x;
  }

  // Add the warps' parts to `scores`, and leave the tile's weights and shrinks. True if a base was raised.
  DEVICE bool weigh(float (&scores)[4], Exchange& exchange, int tile, int key, float scale) {
    const int lane = lane_id();
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float4 part = exchange.scores[warp][tile][lane];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = key + lane / 4 + i / 2 * 8 < sees[i % 2] ? scores[i] * scale : -infinity();
    const float best[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    const bool raised = __any_sync(ALL_LANES, best[0] > base[0] + HEADROOM || best[1] > base[1] + HEADROOM);
    float shrink[2] = {1, 1};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (raised) {
        const float top = over_keys(best[h], Max());
        if (top > base[h] + HEADROOM) shrink[h] = fast_exp2(base[h] - top), base[h] = top;
      }
      scores[h] = fast_exp2(scores[h] - base[h]), scores[h + 2] = fast_exp2(scores[h + 2] - base[h]);
      sum[h] = fmaf(sum[h], shrink[h], scores[h] + scores[h + 2]);
    }
    exchange.weights[tile][lane] = pack<TILE_BF16>(scores[0], scores[1]);
    exchange.weights[tile][lane + 32] = pack<TILE_BF16>(scores[2], scores[3]);
    if (lane < 4) reinterpret_cast<float2*>(exchange.shrinks)[4 * tile + lane] = {shrink[0], shrink[1]};
    return raised;
  }
};

// A warp's channels of the first `tiles` tiles, which is an even number.
struct Channels {
  int tiles;
  uint4 queries[TILES][2];          // B fragments
  float out[TILES][STEPS][4] = {};  // C fragments, not yet divided by the sum

  DEVICE Channels(const WideItem& item, const half* prepared) : tiles(ceil_div(item.queries, 16) * 2) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const half* head = prepared + item.head(8 * tile + lane_id() / 4) * HEAD;
      const uint4* own = reinterpret_cast<const uint4*>(head) + warp_id() * 8 + lane_id() % 4 * 2;
      queries[tile][0] = own[0], queries[tile][1] = own[1];
    }
  }

  template <bool IS_BF16>
  static DEVICE void multiply(float (&scores)[4], const Fragments& keys, const uint4 (&query)[2], int step) {
    const uint4 b = query[step / 2];
    mma<IS_BF16>(scores, keys[step], step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
  }

  DEVICE void score(const Fragments& keys, float4 (&parts)[TILES][32]) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      if (tile >= tiles) break;
      float c[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) multiply<TILE_BF16>(c[i % 2], keys, queries[tile + i % 2], i / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) parts[tile + i][lane_id()] = {c[i][0], c[i][1], c[i][2], c[i][3]};
    }
  }

  DEVICE void shrink(const float* shrinks) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (tile >= tiles) break;
      const float2 by = reinterpret_cast<const float2*>(shrinks)[4 * tile + lane_id() % 4];
#pragma unroll
      for (int i = 0; i < 4 * STEPS; ++i) out[tile][i / 4][i % 4] *= i % 2 ? by.y : by.x;
    }
  }

  DEVICE void add_values(const Fragments& values, const Exchange& exchange) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      if (tile >= tiles) break;
      half2 p[4];
      load_matrices_transposed(p, exchange.weights[tile] + 4 * lane_id());
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i)
        mma<TILE_BF16>(out[tile + i % 2][i / 2], values[i / 2], p[i % 2 * 2], p[i % 2 * 2 + 1]);
    }
  }

  // Transpose through the warp's own `spare`, and call write(query, four channels): lane l has those from 4 * (l % 16).
  template <class Write>
  DEVICE void drain(float* spare, Write write) const {
    constexpr int ROW = WARP_CHANNELS + 4;  // padded against bank conflicts
    const int lane = lane_id();
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (tile >= tiles) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * STEPS; ++i)
        spare[(lane % 4 * 2 + i % 2) * ROW + i / 2 * 8 + lane / 4] = out[tile][i / 4][i % 4];
      __syncwarp();
#pragma unroll 1
      for (int row = lane / 16; row < 8; row += 2)
        write(8 * tile + row, reinterpret_cast<const float4*>(spare + row * ROW)[lane % 16]);
    }
  }
};

// What the end of the kernel needs of a query. They take the place of the weights.
struct alignas(16) Result {
  float base, sum;
  size_t at;  // in `out` or in `partials`
};

DEVICE void finish(const WideItem& item, const Softmax& softmax, const Channels& channels, Exchange& exchange,
                   half* out, float* partials) {
  Result* results = reinterpret_cast<Result*>(exchange.weights);
  const int lane = lane_id(), own = 8 * warp_id() + lane % 4 * 2 + lane / 4 % 2;
  const float sums[2] = {Softmax::over_keys(softmax.sum[0], Sum()), Softmax::over_keys(softmax.sum[1], Sum())};
  __syncthreads();
  if (lane < 8)
    results[own] = {lane < 4 ? softmax.base[0] : softmax.base[1], lane < 4 ? sums[0] : sums[1],
                    item.splits > 1 ? item.partial(item.split, own) : item.head(own) * HEAD};
  __syncthreads();
  const int channel = warp_id() * WARP_CHANNELS + lane % 16 * 4;
  channels.drain(reinterpret_cast<float*>(exchange.scores[warp_id()]), [&](int query, float4 x) {
    if (query >= item.queries) return;
    const Result result = results[query];
    if (item.splits > 1) {
      float4* partial = reinterpret_cast<float4*>(partials + result.at + channel);
      *partial = x;
      if (channel < PARTIAL - HEAD) partial[HEAD / 4] = {result.base, result.sum, 0, 0};  // twice, to fill the sector
    } else {
      const float scale = __fdividef(1, result.sum);
      *reinterpret_cast<uint2*>(out + result.at + channel) = {pack<TILE_BF16>(x.x * scale, x.y * scale),
                                                              pack<TILE_BF16>(x.z * scale, x.w * scale)};
    }
  });
}

KERNEL(THREADS) wide_attention(const Counts* counts, const DecodeItem* decode_items, const PrefillItem* prefill_items,
                               const int* pages, int slot_pages, int heads, int group, u8* pool, const fp16* centres,
                               const half* q, int q_width, const float* rope, const int* rope_starts, int adjacent,
                               float scale, half* out, float* partials) {
  extern __shared__ __align__(128) u8 shared[];
  auto& ring = reinterpret_cast<Room*>(shared)->ring;
  Exchange& exchange = reinterpret_cast<Room*>(shared)->exchange;
  const WideItem item(counts, decode_items, prefill_items, heads, group);
  const int kv_head = blockIdx.x, kv_heads = gridDim.x;
  const KvHead kv = {pool, nullptr, centres, pages + item.slot * slot_pages, kv_head, kv_heads, slot_pages};
  if (OVERLAP && !item.spare) {  // the page id is read again after the wait, so a stale one does no harm
    const u8* record = pool + (size_t(load_coherent(kv.pages + item.first_page)) * kv_heads + kv_head) * RECORD_BYTES;
    for (int i = threadIdx.x * 128; i < RECORD_BYTES; i += THREADS * 128) prefetch(record + i);
  }
  wait_for_inputs();
  if (item.spare) return;

  const int warp = uniform_warp_id(), lane = lane_id();
  const int first_key = item.first_page * PAGE_TOKENS, stop_key = min(item.sees(QUERIES), item.stop_page * PAGE_TOKENS);
  const auto fetch = [&](int key, int stage) {
    if (key < stop_key) fetch_stage(ring[stage], kv, key, stop_key - key);
    else let_next_start();
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(first_key + stage * KEYS, stage);

  uint4* turned_query = exchange.turned_queries + threadIdx.x;
  if constexpr (LATENT) {
    const int query = 8 * warp + lane / 4;
    const half* x = q + (item.head(query) + 1) * q_width - TURNED;
    const float* turns = rope_row(rope, TURNED / 2, rope_starts, item.slot, item.sees(query) - 1);
    const auto pair = [&](int i) { return turned_pair(x, 4 * i + lane % 4, adjacent, turns); };
    turned_query[0] = {pair(0), pair(1), pair(2), pair(3)};
    turned_query[THREADS] = {pair(4), pair(5), pair(6), pair(7)};
  }
  Softmax softmax = {{item.sees(8 * warp + lane % 4 * 2), item.sees(8 * warp + lane % 4 * 2 + 1)}};
  Channels channels(item, out);

  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int key = first_key; key < stop_key; key += KEYS) {
    __syncwarp();  // every lane has left the stage before
    fetch(key + (STAGES - 1) * KEYS, free_stage);
    wait_copies<STAGES - 1>();
    __syncwarp();
    const u8* share = ring[stage] + warp * SHARE_BYTES;
    Fragments a;
    read_keys(a, share, key, stop_key - key);
    channels.score(a, exchange.scores[warp]);
    __syncthreads();  // the turned keys have landed too

    bool raised = false;
    if (warp < channels.tiles) {
      float scores[4] = {};
      if constexpr (LATENT) {
        read_rows(a, ring[stage] + STAGE_TURNED, false);
        const uint4 query[2] = {turned_query[0], turned_query[THREADS]};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) Channels::multiply<BF16>(scores, a, query, step);
      }
      raised = softmax.weigh(scores, exchange, warp, key, scale * LOG2_E);
    }
    read_values(a, share, stop_key - key);
    if (__syncthreads_or(raised)) channels.shrink(exchange.shrinks);
    channels.add_values(a, exchange);
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  // The item is found again, so that the loop need not keep it.
  const WideItem again(counts, opaque(decode_items), opaque(prefill_items), heads, group);
  finish(again, softmax, channels, exchange, out, partials);
}
