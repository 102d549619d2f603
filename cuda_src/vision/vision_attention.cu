// Bidirectional attention, by the online softmax of attention.cuh. Bound by the tensor cores.
//
//   q     half  [queries][query_stride]   each begins with [heads][size], so all three may lie in one projection
//   k, v  half  [keys][key_stride]
//   out   half  [queries][heads][size]
//
// Work:   the grid is (heads, tiles of queries). The block reads 64 keys and values at a time, and each of its four
//         warps takes 16 queries: an image tile has so few that larger blocks would leave SMs idle.
// Shared: the queries, then STAGES tiles laid out as pages. A head is padded with zeros to HEAD here and only here,
//         so the matmuls on either side keep their true size. Only its first USED channels are multiplied.
// Needs:  size <= USED <= HEAD, and size and the strides are multiples of 8. Reference: gpu/cpu/vision.py.
#include "attention/attention.cuh"

constexpr int THREADS = 128, WARP_QUERIES = 16, QUERIES = 4 * WARP_QUERIES;
constexpr int KEYS = TIER == 70 ? 16 : 64;  // scored at once, as in prefill

// Start the block copying a page's worth of rows of one head. Rows from `count` on become zeros.
DEVICE void fetch_rows(u8* tile, const half* rows, int stride, int count, int size) {
  const int first = threadIdx.x / HEAD_CHUNKS, chunk = threadIdx.x % HEAD_CHUNKS;
#pragma unroll 4
  for (int row = 0; row < PAGE_TOKENS; row += THREADS / HEAD_CHUNKS)
    copy_async_or_zero(tile + tile_offset(first + row, chunk), rows + (first + row) * stride + 8 * chunk,
                       first + row < count && 8 * chunk < size);
}

// Scores will be divided by the root of HEAD, so a shorter query is scaled to make up for it.
DEVICE void load_queries(u8* tile, const half* rows, int stride, int count, int size) {
  const int chunk = threadIdx.x % HEAD_CHUNKS;
  const float factor = sqrtf(float(HEAD) / size);
#pragma unroll 2
  for (int row = threadIdx.x / HEAD_CHUNKS; row < QUERIES; row += THREADS / HEAD_CHUNKS) {
    Floats8 x = {};
    if (row < count && 8 * chunk < size) x = unpack<BF16>(reinterpret_cast<const uint4*>(rows + row * stride)[chunk]);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= factor;
    *reinterpret_cast<uint4*>(tile + tile_offset(row, chunk)) = pack(x);
  }
}

KERNEL(THREADS) vision_attention(const half* q, int queries, int query_stride, const half* k, const half* v, int keys,
                                 int key_stride, int size, half* out) {
  extern __shared__ __align__(128) u8 shared[];
  const int column = blockIdx.x * size, first_row = blockIdx.y * QUERIES;
  const int first_query = uniform_warp_id() * WARP_QUERIES;
  const auto stage = [&](int key) { return shared + QUERIES * HEAD_BYTES + key / PAGE_TOKENS % STAGES * TILE_BYTES; };
  const auto fetch = [&](int key) {
    const size_t start = size_t(key) * key_stride + column;
    fetch_rows(stage(key), k + start, key_stride, keys - key, size);
    fetch_rows(stage(key) + TILE_BYTES / 2, v + start, key_stride, keys - key, size);
    commit_copies();
  };
  fetch(0);
  load_queries(shared, q + size_t(first_row) * query_stride + column, query_stride, queries - first_row, size);

  const int seen = first_row + first_query < queries ? keys : 0;  // a warp with no query only helps to copy
  Attention<1, USED> attention;
#pragma unroll 1
  for (int first = 0; first < keys; first += PAGE_TOKENS) {
    wait_copies<0>();
    __syncthreads();  // this tile has landed, and every warp has left the one before
    const int next = first + PAGE_TOKENS;
    if (STAGES > 1 && next < keys) fetch(next);
#pragma unroll 1
    for (int key = first; key < min(next, seen); key += KEYS) {
      const auto visible = [&](int, int, int offset) { return offset < keys - key; };
      const TileReader reader(stage(first), key - first);
      attention.add<KEYS>(shared + first_query * HEAD_BYTES, reader, key + KEYS > keys, visible);
    }
    if (STAGES == 1 && next < keys) __syncthreads(), fetch(next);
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + first_query + 8 * h + lane_id() / 4;
    const float scale = 1 / attention.total(0, h);
    half2* pairs = reinterpret_cast<half2*>(out + size_t(row) * gridDim.x * size + column) + lane_id() % 4;
#pragma unroll
    for (int n = 0; n < USED / 8; ++n)
      if (row < queries && 8 * n < size)
        pairs[4 * n] = pack(attention.out[0][n][2 * h] * scale, attention.out[0][n][2 * h + 1] * scale);
  }
}
