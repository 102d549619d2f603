// What the kernels for heads of 512 share. Such a head is too wide for one warp's accumulators, so a block's warps
// divide its channels. There are two kinds of cache (kv_cache.cuh): keys and values, as for any other head, or with
// LATENT, one latent that is both, and a short key that RoPE has turned.
//
//   out       half  [rows][heads][HEAD]   holds in turn the prepared queries, and the output
//   partials  f32   [split items][kv_heads][QUERIES][PARTIAL]   see splits.cuh
#pragma once
#include "attention/head.cuh"
#include "attention/splits.cuh"

constexpr int QUERIES = 64;                          // of a work item, for decode and prefill alike
constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int WARP_CHANNELS = HEAD / WARPS, TURNED = 64;
static_assert(HEAD_THREADS == 32 && WARP_CHANNELS == 64, "a warp holds a head, or 128 bytes of each of many");

// Where a prepared query keeps channels [2 * pair, 2 * pair + 2). A lane's B fragments are then side by side.
DEVICE int prepared_word(int pair) { return pair / 32 * 32 + pair % 4 * 8 + pair % 32 / 4; }

// A position's cosines and sines, from f32 [positions][pairs][2]. `starts` is as in `slot_rope`.
DEVICE const float* rope_row(const float* rope, int pairs, const int* starts, int slot, int position) {
  return rope + size_t((starts ? starts[slot] : 0) + position) * 2 * pairs;
}

// A pair of the TURNED channels that latent attention's queries and keys end in, after RoPE.
DEVICE half2 turned_pair(const half* x, int pair, bool adjacent, const float* rope_row) {
  const int first = adjacent ? 2 * pair : pair, second = first + (adjacent ? 1 : TURNED / 2);
  const float2 v = unpack(x[first].bits | u32(x[second].bits) << 16);
  const float2 turn = reinterpret_cast<const float2*>(rope_row)[pair];
  return pack(fmaf(v.x, turn.x, -v.y * turn.y), fmaf(v.y, turn.x, v.x * turn.y));
}

// A block's work item, for KV head blockIdx.x, from whichever table is not null. Its queries are numbered from 0, and
// any past the last stand for the last.
struct WideItem : PrefillItem {
  int heads, group, queries;
  bool spare;

  DEVICE WideItem(const Counts* counts, const DecodeItem* decode_items, const PrefillItem* prefill_items, int heads,
                  int group)
      : PrefillItem(decode_items ? widened(decode_items[blockIdx.y]) : prefill_items[blockIdx.y]),
        heads(heads),
        group(group),
        queries(min(tokens * group - first_query, QUERIES)),
        spare(blockIdx.y >= (decode_items ? counts->decode_items : counts->prefill_items)) {}

  DEVICE int token(int query) const { return (first_query + min(query, queries - 1)) / group; }
  DEVICE int sees(int query) const { return start + token(query) + 1; }  // keys
  // Among the [rows][heads].
  DEVICE size_t head(int query) const {
    return size_t(row + token(query)) * heads + blockIdx.x * group + (first_query + min(query, queries - 1)) % group;
  }
  DEVICE size_t partial(int split, int query) const {
    return (size_t(first_partial(*this) + split) * QUERIES + query) * PARTIAL;
  }

 private:
  static DEVICE PrefillItem widened(DecodeItem d) {
    return {d.row, d.slot, d.position, d.tokens, d.first_query, d.first_page, d.stop_page, d.splits_before, d.split,
            d.splits};
  }
};
