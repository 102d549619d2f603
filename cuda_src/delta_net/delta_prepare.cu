// All that a chunk needs and that does not depend on the state: q, k and v after the convolution, T, P and the decays.
// Bound by reading qkvz and writing the rows. The equations and layouts are in chunks.cuh and delta_net.cuh.
//
// Work: the grid is (key heads, chunks). A warp convolves eight tokens of each part, takes a quarter of K K^T and
//       Q K^T, and then finds T and P for one value head.
#include "delta_net/chunks.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, RUN = CHUNK_TOKENS / WARPS;
constexpr float LEAST_LOG_ALPHA = -48;  // as good as 0, and small enough to leave a chunk's sums their precision

using Products = float[CHUNK_TOKENS][CHUNK_TOKENS + 8];  // padded against bank conflicts

// Sixteen rows of Q K^T or K K^T.
DEVICE void take_products(Products& products, const PaddedKeyRow* rows, int part, int first) {
  const PaddedKeyRow& row = rows[first + lane_id() % 16];
  half2 a[HEAD / 16][4];
#pragma unroll
  for (int step = 0; step < HEAD / 16; ++step)
    load_matrices(a[step], (part == KEY ? row.key : row.query) + 16 * step + lane_id() / 16 * 8);
  float c[CHUNK_TOKENS / 8][4] = {};
  multiply<false, sizeof(PaddedKeyRow)>(c, a, rows->key);
#pragma unroll
  for (int n = 0; n < CHUNK_TOKENS / 8; ++n)
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float* pair = &products[first + lane_id() / 4 + 8 * h][8 * n + lane_id() % 4 * 2];
      *reinterpret_cast<float2*>(pair) = {c[n][2 * h], c[n][2 * h + 1]};
    }
}

// Lane j has the gates of token j, and finds column j of T by forward substitution, in fp32.
DEVICE void solve(const Products (&products)[2], Gates gates, ValueRow* rows, int tokens) {
  const int j = lane_id();
  float log_g = gates.log_alpha < LEAST_LOG_ALPHA ? LEAST_LOG_ALPHA : gates.log_alpha;  // NaN stays
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const float before = __shfl_up_sync(ALL_LANES, log_g, distance); j >= distance) log_g += before;
  const float to_end = fast_exp2(__shfl_sync(ALL_LANES, log_g, tokens - 1) - log_g);
  if (j < tokens) rows[j].factors.from_start = fast_exp2(log_g), rows[j].factors.to_end = to_end;

  float column[CHUNK_TOKENS] = {};
#pragma unroll
  for (int i = 0; i < CHUNK_TOKENS; ++i) {
    float sum = 0;
#pragma unroll
    for (int m = 0; m < i; m += 4) {
      const float4 known = {column[m], column[m + 1], column[m + 2], column[m + 3]};
      sum = dot(reinterpret_cast<const float4&>(products[KEY][i][m]), known, sum);
    }
    column[i] = __shfl_sync(ALL_LANES, gates.beta, i) * ((i == j) - sum);
    const float log_ratio = __shfl_sync(ALL_LANES, log_g, i) - log_g, ratio = j <= i ? LIFT * fast_exp2(log_ratio) : 0;
    const half2 pair = pack<false>(column[i] * ratio, products[QUERY][i][j] * ratio);
    if (i < tokens) rows[i].t[j] = {u16(pair)}, rows[i].p[j] = {u16(pair >> 16)};
  }
}

KERNEL(THREADS) delta_prepare(const Counts* counts, const StateItem* items, const Chunk* chunks, int key_heads,
                              int heads, const half* qkvz, const float* ab, const float* conv, const float* rates,
                              const float* dt_bias, u8* pool, int room, u8* key_rows, u8* value_rows) {
  __shared__ PaddedKeyRow tile[CHUNK_TOKENS];
  __shared__ __align__(16) Products products[2];
  wait_for_inputs();
  let_next_start();
  if (blockIdx.y >= counts->chunks) return;
  const Chunk chunk = chunks[blockIdx.y];
  const StateItem item = items[chunk.item];
  const int group = heads / key_heads, warp = uniform_warp_id(), run = warp * RUN, row = item.row + chunk.first;
  const auto span_of = [&](int member) {
    return HeadSpan{item, int(blockIdx.x) * group + member, key_heads, heads, qkvz, pool, int(blockIdx.x)};
  };
  const auto rows_of = [&](int member) {
    return reinterpret_cast<ValueRow*>(value_rows) + size_t(span_of(member).head) * room + row;
  };
  const auto convolve = [&](int member, int part) {
    return Convolution<RUN>(span_of(member), conv, part, chunk.first + run, chunk.first + chunk.tokens);
  };

  KeyRow* keys = reinterpret_cast<KeyRow*>(key_rows) + size_t(blockIdx.x) * room + row;
#pragma unroll 1
  for (int part = QUERY; part <= KEY; ++part) {
    const auto mixed = convolve(0, part);
#pragma unroll
    for (int i = 0, token = run; i < RUN; ++i, ++token) {
      const uint2 x = pack<false>(unit_vector(mixed[i]));
      own(part == KEY ? tile[token].key : tile[token].query) = x;
      if (token < chunk.tokens) own(part == KEY ? keys[token].key : keys[token].query) = x;
    }
  }
#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    const auto mixed = convolve(member, VALUE);
    ValueRow* rows = rows_of(member);
#pragma unroll
    for (int i = 0, token = run; i < RUN; ++i, ++token) {
      const float4 v = mixed[i];
      const float most = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
      const float unit = fmaxf(warp_reduce(most, Max()), LEAST_UNIT);
      if (token >= chunk.tokens) continue;
      own(rows[token].values) = pack<false>(v * __fdividef(1, unit));
      if (lane_id() == 0) rows[token].factors.unit = unit;
    }
  }
  __syncthreads();
  take_products(products[warp / 2], tile, warp / 2, warp % 2 * 16);
  __syncthreads();
#pragma unroll 1
  for (int member = warp; member < group; member += WARPS) {
    const Gates gates = gates_of(span_of(member), chunk.first + min(lane_id(), chunk.tokens - 1), ab, rates, dt_bias);
    solve(products, gates, rows_of(member), chunk.tokens);
  }
}
