// What decode and prefill attention share: a warp's online softmax (Milakov and Gimelshein, 2018, arXiv:1805.02867)
// over tiles of keys, on the tensor cores, as in FlashAttention (Dao et al., 2022, arXiv:2205.14135).
#pragma once
#include "attention/kv_cache.cuh"

// Scores are kept in base 2: log2(e) / sqrt(SIZE).
constexpr float SCORE_SCALE = LOG2_E * (SIZE == 64   ? 0.125f
                                        : SIZE == 80  ? 0.111803399f
                                        : SIZE == 96  ? 0.102062073f
                                        : SIZE == 128 ? 0.0883883476f
                                                      : 0.0625f);
static_assert(SIZE == 64 || SIZE == 80 || SIZE == 96 || SIZE == 128 || SIZE == 256, "it has a scale");

// An attention sink (Xiao et al., 2023, arXiv:2309.17453) is one more logit in a head's softmax, with no value. It joins
// the `sum` here, after every merge, and so counts once. `sinks` is f32 [heads], or null.
DEVICE float inverse_total(float sum, float base, const float* sinks, int head) {
  return 1 / (sinks ? sum + fast_exp2(fmaf(sinks[head], LOG2_E, -base)) : sum);
}

// Put a thread's slice of a query into a tile.
DEVICE void store_query(u8* tile, int row, int part, const Slice& query) {
  *reinterpret_cast<uint4*>(tile + tile_offset(row, chunk_index(part, 0))) = chunk_of<TILE_BF16>(query, 0);
  *reinterpret_cast<uint4*>(tile + tile_offset(row, chunk_index(part, 1))) = chunk_of<TILE_BF16>(query, 1);
}

// A lane's A fragment of 16 queries in a tile, for channels [16 * step, 16 * step + 16).
DEVICE void read_queries(half2 (&q)[4], const u8* rows, int step) {
  load_matrices(q, rows + block_offset(lane_id() % 16, lane_id() / 16, step));
}

// The weights of keys [8 * n, 8 * n + 16). Two C fragments side by side are laid out as one A fragment, so P never
// leaves its lane.
template <int BLOCKS>
DEVICE void pack_weights(half2 (&p)[4], const float (&weights)[BLOCKS][4], int n) {
#pragma unroll
  for (int i = 0; i < 4; ++i) p[i] = pack<TILE_BF16>(weights[n + i / 2][i % 2 * 2], weights[n + i / 2][i % 2 * 2 + 1]);
}

// Attention so far for TILES tiles of 16 queries. A lane holds parts of two queries in each: h = 0 and 1 are
// rows g and g + 8. Only the first CHANNELS of a tile's rows are multiplied.
template <int TILES, int CHANNELS = SIZE>
struct Attention {
  float out[TILES][CHANNELS / 8][4] = {};  // C fragments, not yet divided by the sum
  float base[TILES][2];                // a weight is 2^(score - base)
  float sum[TILES][2] = {};  // of this lane's columns alone, until `total`

  DEVICE Attention() {
#pragma unroll
    for (int m = 0; m < TILES; ++m) base[m][0] = base[m][1] = NO_SCORE;
  }

  DEVICE float total(int m, int h) const { return warp_reduce<4>(sum[m][h], Sum()); }

  // Attend to KEYS more keys. If `masked`, query (m, h) sees only those for which visible(m, h, key).
  template <int KEYS, class Reader, class Visible>
  DEVICE void add(const u8* queries, Reader reader, bool masked, Visible visible) {
    float scores[TILES][KEYS / 8][4] = {};
    score(scores, queries, reader);
    if (masked) mask(scores, visible);
    softmax(scores, [&](int m, int h, float shrink) { shrink_out(m, h, shrink); });
    add_values(scores, reader);
  }

  template <int BLOCKS, class Visible>
  static DEVICE void mask(float (&scores)[TILES][BLOCKS][4], Visible visible) {
#pragma unroll
    for (int m = 0; m < TILES; ++m)
#pragma unroll
      for (int i = 0; i < 4 * BLOCKS; ++i)
        if (!visible(m, i % 4 / 2, i / 4 * 8 + lane_id() % 4 * 2 + i % 2)) scores[m][i / 4][i % 4] = -infinity();
  }

  // Turn scores into weights. `base` stands in for the running maximum, and any value near that will do. So it is
  // raised, and the sums rescaled, only when a weight would pass 2^HEADROOM. After the first keys that is rare.
  // `out` is left to the caller: on_raise(m, h, shrink) says what to pass to `shrink_out` before these weights are used.
  template <int BLOCKS, class OnRaise>
  DEVICE void softmax(float (&scores)[TILES][BLOCKS][4], OnRaise on_raise) {
    float best[TILES][2];
    bool exceeded = false;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int m = i / 2, h = i % 2;
      float own = -infinity();
#pragma unroll
      for (int n = 0; n < BLOCKS; ++n) own = fmaxf(own, fmaxf(scores[m][n][2 * h], scores[m][n][2 * h + 1]));
      best[m][h] = own * SCORE_SCALE;
      exceeded |= best[m][h] > base[m][h] + HEADROOM;
    }
    if (__any_sync(ALL_LANES, exceeded)) {
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i)
        on_raise(i / 2, i % 2, raise_base(i / 2, i % 2, warp_reduce<4>(best[i / 2][i % 2], Max())));
    }
#pragma unroll
    for (int m = 0; m < TILES; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * BLOCKS; ++i) {
        float& score = scores[m][i / 4][i % 4];
        score = fast_exp2(fmaf(score, SCORE_SCALE, -base[m][i % 4 / 2]));
        sum[m][i % 4 / 2] += score;
      }
    }
  }

  DEVICE void shrink_out(int m, int h, float shrink) {
#pragma unroll
    for (int n = 0; n < CHANNELS / 8; ++n) out[m][n][2 * h] *= shrink, out[m][n][2 * h + 1] *= shrink;
  }

 private:
  // scores = Q * K^T
  template <int BLOCKS, class Reader>
  DEVICE void score(float (&scores)[TILES][BLOCKS][4], const u8* queries, Reader& reader) {
#pragma unroll(TIER == 70 && Reader::TAKES_ANY_STEP ? 1 : CHANNELS / 16)  // a V100's mma is fifty instructions
    for (int step = 0; step < CHANNELS / 16; ++step) {
      half2 q[TILES][4];
#pragma unroll
      for (int m = 0; m < TILES; ++m) read_queries(q[m], queries + m * 16 * HEAD_BYTES, step);
#pragma unroll
      for (int n = 0; n < BLOCKS; n += 2) {
        half2 k[4];
        reader.keys(k, n / 2, step);
#pragma unroll
        for (int m = 0; m < TILES; ++m) {
          mma<TILE_BF16>(scores[m][n], q[m], k[0], k[1]);
          mma<TILE_BF16>(scores[m][n + 1], q[m], k[2], k[3]);
        }
      }
    }
  }

  // A query's base moves for its own scores alone, so its bits do not depend on its neighbours in the tile.
  DEVICE float raise_base(int m, int h, float best) {
    const float raised = best > base[m][h] + HEADROOM ? best : base[m][h], shrink = fast_exp2(base[m][h] - raised);
    base[m][h] = raised;
    sum[m][h] *= shrink;
    return shrink;
  }

  // out += P * V
  template <int BLOCKS, class Reader>
  DEVICE void add_values(const float (&weights)[TILES][BLOCKS][4], Reader& reader) {
#pragma unroll
    for (int n = 0; n < BLOCKS; n += 2) {
      half2 p[TILES][4];
#pragma unroll
      for (int m = 0; m < TILES; ++m) pack_weights(p[m], weights[m], n);
#pragma unroll
      for (int step = 0; step < CHANNELS / 16; ++step) {
        half2 v[4];
        reader.values(v, n / 2, step);
#pragma unroll
        for (int m = 0; m < TILES; ++m) {
          mma<TILE_BF16>(out[m][2 * step], p[m], v[0], v[1]);
          mma<TILE_BF16>(out[m][2 * step + 1], p[m], v[2], v[3]);
        }
      }
    }
  }
};
