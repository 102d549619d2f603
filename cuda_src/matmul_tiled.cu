// out = x * W^T for any number of tokens. Bound by reading W up to about 50 tokens, and by the tensor cores
// from there, where each weight is dequantized once for all of a warp's tokens.
//
//   x         half  [tokens][inputs]
//   weights   records (records.cuh)
//   out       as `epilogue` says (matmul.cuh)
//   partials  f32   [tiles][splits][a block's sums]   only if the grid has several splits
//   counters  u32   [tiles]
//
// Work:   the grid is (token tiles, channel tiles, splits of K), so that blocks which share weights run
//         together. A block is STRIP_WARPS x TOKEN_WARPS warps, each with WARP_STRIPS strips and WARP_TILES
//         tiles of eight tokens. The last split to finish adds up all of them in order.
// Shared: a ring of STAGES stages. Each holds one record's inputs for every token, then a record of every strip.
// Needs:  inputs % 8 == 0, and no more splits than records. One split unless CAN_SPLIT.
#include "matmul.cuh"

constexpr int THREADS = 32 * STRIP_WARPS * TOKEN_WARPS;
constexpr int BLOCK_STRIPS = STRIP_WARPS * WARP_STRIPS, BLOCK_TOKENS = TOKEN_WARPS * WARP_TILES * 8;
constexpr int X_BYTES = BLOCK_TOKENS * X_ROW_BYTES;
constexpr int STAGE_BYTES = X_BYTES + BLOCK_STRIPS * Record::BYTES;
static_assert(STAGE_BYTES % 128 == 0, "the swizzle needs every stage to start in bank 0");

using Sums = float[WARP_STRIPS][WARP_TILES][4];

// One thread's share of filling a stage. Its addresses are worked out once, and step along K.
struct StageFetcher {
  static constexpr int ROW_CHUNKS = X_ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
  static constexpr int STRIP_THREADS = THREADS / BLOCK_STRIPS;
  static_assert(ROWS_AT_ONCE % 8 == 0 && BLOCK_TOKENS % ROWS_AT_ONCE == 0, "a thread keeps one swizzle");

  const half* x;     // this thread's first row
  const u8* strip;   // the strip that it helps to fetch
  int rows, inputs;  // rows from its first to the end of x

  DEVICE StageFetcher(const half* all_x, const u8* weights, int tokens, int inputs, int outputs) : inputs(inputs) {
    const int row = blockIdx.x * BLOCK_TOKENS + threadIdx.x / ROW_CHUNKS;
    x = all_x + size_t(row) * inputs;
    rows = tokens - row;
    // Strips past the end repeat the last one, and their sums are dropped.
    const size_t index = min(int(blockIdx.y * BLOCK_STRIPS + threadIdx.x / STRIP_THREADS), (outputs - 1) / STRIP);
    strip = weights + index * ceil_div(inputs, Record::K) * Record::BYTES;
  }

  DEVICE void fetch(u8* stage, int record) const {
    const int lead = threadIdx.x % STRIP_THREADS * 16;
    u8* to = stage + X_BYTES + threadIdx.x / STRIP_THREADS * Record::BYTES + lead;
    const u8* from = strip + record * Record::BYTES + lead;
#pragma unroll
    for (int i = 0; i < Record::BYTES; i += STRIP_THREADS * 16)
      if (i + STRIP_THREADS * 16 <= Record::BYTES || i + lead < Record::BYTES) copy_async(to + i, from + i);

    // Rows past the last token keep stale bytes, which reach no other token's sums.
    // Inputs past the end must be zeros, since a zero weight does not cancel a NaN.
    const int chunk = threadIdx.x % ROW_CHUNKS, k = record * Record::K + chunk * 8;
    u8* x_to = stage + swizzled(threadIdx.x / ROW_CHUNKS, chunk, X_ROW_BYTES);
    const half* x_from = x + (k < inputs ? k : 0);
#pragma unroll
    for (int row = 0; row < BLOCK_TOKENS; row += ROWS_AT_ONCE)
      if (row < rows) copy_async_or_zero(x_to + row * X_ROW_BYTES, x_from + row * inputs, k < inputs);
  }
};

// Publish this split's sums. In the tile's last block to do so, replace them with the total and return true.
DEVICE bool join_splits(Sums& sums, float* partials, u32* counters) {
  constexpr int FRAGMENTS = WARP_STRIPS * WARP_TILES;
  const int tile = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
  float4* first = reinterpret_cast<float4*>(partials) + tile * splits * FRAGMENTS * THREADS + threadIdx.x;
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    float(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
    first[(blockIdx.z * FRAGMENTS + f) * THREADS] = {c[0], c[1], c[2], c[3]};
    c[0] = c[1] = c[2] = c[3] = 0;
  }
  if (!last_to_arrive(counters + tile, splits)) return false;

#pragma unroll(FRAGMENTS <= 2 ? 4 : 1)
  for (int split = 0; split < splits; ++split) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) {
      float(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
      const float4 part = load_coherent(first + (split * FRAGMENTS + f) * THREADS);
      c[0] += part.x, c[1] += part.y, c[2] += part.z, c[3] += part.w;
    }
  }
  return true;
}

// A token at a time, so that its test and its address are shared by all the warp's strips.
template <class Write>
DEVICE void write_sums(const Sums& sums, Write write, const float* bias, int first_token, int tokens,
                       int first_channel, int outputs) {
  const int channel = first_channel + lane_id() / 4 * 2;
  float2 offsets[WARP_STRIPS];
#pragma unroll
  for (int s = 0; s < WARP_STRIPS; ++s)
    offsets[s] = bias_of(channel + s * STRIP < outputs ? bias : nullptr, channel + s * STRIP);
#pragma unroll
  for (int j = 0; j < 2 * WARP_TILES; ++j) {
    const int token = first_token + j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
    if (token >= tokens) break;
    const size_t pair = pair_index(token, channel, outputs);
#pragma unroll
    for (int s = 0; s < WARP_STRIPS; ++s)
      if (channel + s * STRIP < outputs)
        write(pair + s * STRIP / 2, float2{sums[s][j / 2][j % 2], sums[s][j / 2][j % 2 + 2]} + offsets[s]);
  }
}

KERNEL(THREADS) matmul_tiled(const half* x, const u8* weights, const float* bias, int tokens, int inputs,
                             int outputs, int epilogue, void* out, float* partials, u32* counters) {
  extern __shared__ __align__(128) u8 shared[];
  const int records = ceil_div(inputs, Record::K);
  const int start = records * blockIdx.z / gridDim.z, stop = records * (blockIdx.z + 1) / gridDim.z;
  const int warp_strip = warp_id() % STRIP_WARPS * WARP_STRIPS, warp_token = warp_id() / STRIP_WARPS * WARP_TILES * 8;
  const int first_token = blockIdx.x * BLOCK_TOKENS + warp_token;

  const StageFetcher fetcher(x, weights, tokens, inputs, outputs);
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) {
    if (start + i < stop) fetcher.fetch(shared + i * STAGE_BYTES, start + i);
    commit_copies();
  }

  const int x_row = warp_token + lane_id() / 16 * 8 + lane_id() % 8;
  Sums sums = {};
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int record = start; record < stop; ++record) {
    wait_copies<STAGES - 2>();
    __syncthreads();  // this stage has landed, and every warp has left the one before
    if (record + STAGES - 1 < stop) fetcher.fetch(shared + free_stage * STAGE_BYTES, record + STAGES - 1);
    commit_copies();

    const u8* tile = shared + stage * STAGE_BYTES;
    if (first_token < tokens)
      multiply_records(sums, tile + X_BYTES + warp_strip * Record::BYTES, tile, x_row, X_ROW_BYTES);
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  if (CAN_SPLIT && gridDim.z > 1 && !join_splits(sums, partials, counters)) return;

  const int first_channel = (blockIdx.y * BLOCK_STRIPS + warp_strip) * STRIP;
  with_writer(epilogue, out, [&](auto write) {
    write_sums(sums, write, bias, first_token, tokens, first_channel, outputs);
  });
}
