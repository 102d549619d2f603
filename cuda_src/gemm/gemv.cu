// GEMV: out = x * W^T for up to 8 tokens. Bound by reading W once, so nothing in the main loop makes warps wait
// for each other, and nothing passes between blocks.
//
//   x             half  [tokens][inputs]   or null, to take RMSNorm(residual) * gain in its place
//   residual      f32   [*][inputs]        its rows `row_indices`, or its first rows if that is null
//   weights       records (records.cuh)
//   out           as `epilogue` says (epilogue.cuh)
//   scales        f32   [strips][16]       for a QUANTIZED_INPUT, with `token_scales` and no norm
//   expert_tiles  ExpertTile               or null. With them, `weights` and `scales` have each expert's strips in
//                                          turn, x, `row_indices` and `out` have sorted rows, and `tokens` is unused.
//
// Work:   a block owns a run of whole strips, which is one run of records. Each warp streams an equal part
//         of it through a ring of its own, and the warps' sums are added in warp order.
//
//             strips   |------- 0 -------|------- 1 -------|------- 2 -------|
//             warps    |---- 0 ----|---- 1 -----|---- 2 -----|----- 3 -------|
//             sums     |     0     |  1  |  2   |     3    |4|       5       |   index = strip + warp
//
//         The expert tiles in use share the grid equally, and each is a matmul of its own.
// Shared: the rings, of `stages` records each, then all of x, then the sums.
// Early:  the rings are filled, and the gain prefetched, before the wait, unless a router selects the weights.
// Needs:  inputs % 8 == 0, 2 to 4 stages, and a block for each expert tile.
#include "common/norm.cuh"
#include "gemm/matmul.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS;

// Wait for the oldest record of a ring. Its depth is an argument, so that a launch can leave room for the next one.
DEVICE void wait_for_record(int stages) {
  if (stages == 4) wait_copies<3>();
  else if (stages == 3) wait_copies<2>();
  else wait_copies<1>();
  __syncwarp();
}

// Start copying the record at `next`, which points at this lane's first 16 bytes, and step to the one after it.
DEVICE void fetch_record(u8* stage, const u8*& next) {
#pragma unroll
  for (int i = 0; i < Record::BYTES; i += 512)
    if (i + 512 <= Record::BYTES || lane_id() < Record::BYTES % 512 / 16)
      copy_async(stage + i + lane_id() * 16, next + i);
  next += Record::BYTES;
}

// Where a pair of channels lies among a warp's sums for one strip. The even tokens come first, so that what a warp
// stores at once is contiguous.
DEVICE int sum_index(int token, int pair, int tokens) {
  const int even = (tokens + 1) / 2;
  return token % 2 ? 8 * even + pair * (tokens - even) + token / 2 : pair * even + token / 2;
}

// A thread's part in filling shared memory with the block's input. A team of warps takes each token.
struct InputLoader {
  u8* tile;
  int row_bytes, inputs;
  int team, token;    // warps in a team, and this team's token
  int first, stride;  // of this thread's chunks
  bool idle;          // the warps left over when the tokens do not divide them

  DEVICE InputLoader(u8* tile, int row_bytes, int tokens, int inputs)
      : tile(tile), row_bytes(row_bytes), inputs(inputs), team(WARPS / tokens), token(warp_id() / team),
        first(threadIdx.x - token * team * 32), stride(team * 32), idle(token >= tokens) {}

  DEVICE int chunks() const { return idle ? 0 : inputs / 8; }
  DEVICE uint4* address(int chunk) const { return reinterpret_cast<uint4*>(tile + swizzled(token, chunk, row_bytes)); }

  // The last record's spare inputs must be zeros, since a zero weight does not cancel a NaN.
  DEVICE void pad() const {
    if (!idle && chunks() + first < row_bytes / 16) *address(chunks() + first) = {0, 0, 0, 0};
  }

  // Through registers, since a wait for a background copy would also wait for all the weights ahead of it.
  DEVICE void copy(const half* x) const {
    const uint4* row = reinterpret_cast<const uint4*>(x + token * inputs);
#pragma unroll 1
    for (int chunk = first; chunk < chunks(); chunk += 4 * stride) {
      uint4 held[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (chunk + i * stride < chunks()) held[i] = row[chunk + i * stride];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (chunk + i * stride < chunks()) *address(chunk + i * stride) = held[i];
    }
  }

  DEVICE void norm(const float* residual, const int* row_indices, const float* gain, float epsilon,
                   float* scratch) const {
    const size_t row = row_indices && !idle ? row_indices[token] : token;
    const Floats8* values = reinterpret_cast<const Floats8*>(residual + row * inputs);
    const Floats8* gains = reinterpret_cast<const Floats8*>(gain);
    const Floats8 first_gain = gains[first < chunks() ? first : 0];  // asked for before the barrier
    float squares = 0;
#pragma unroll 2
    for (int chunk = first; chunk < chunks(); chunk += stride) squares = add_squares(squares, values[chunk]);
    squares = warp_reduce(squares, Sum());
    if (lane_id() == 0) scratch[warp_id()] = squares;
    __syncthreads();

    squares = warp_reduce(lane_id() < team && !idle ? scratch[token * team + lane_id()] : 0.0f, Sum());
    const float scale = inverse_rms(squares, inputs, epsilon);
    if (first < chunks()) *address(first) = normalised(values[first], scale, first_gain);
#pragma unroll 2
    for (int chunk = first + stride; chunk < chunks(); chunk += stride)
      *address(chunk) = normalised(values[chunk], scale, gains[chunk]);
  }
};

RESIDENT_KERNEL(THREADS, GEMV_BLOCKS) gemv(const half* x, const float* residual, const int* row_indices,
                                           const float* gain, float epsilon, const u8* weights, const float* bias,
                                           int tokens, int inputs, int outputs, int epilogue, void* out, int stages,
                                           const float* scales, const float* token_scales,
                                           const ExpertTile* expert_tiles) {
  extern __shared__ __align__(128) u8 shared[];
  const int all_strips = ceil_div(outputs, STRIP);
  ExpertTile rows = {0, 0, tokens};
  u32 block = blockIdx.x, blocks = gridDim.x;
  if (expert_tiles) {
    wait_for_inputs();
    const u32 total = in_use(expert_tiles);
    blocks = min(blocks / max(total, 1u), u32(all_strips));
    if (block >= total * blocks) return;
    rows = expert_tiles[block / blocks], block %= blocks;
    tokens = __shfl_sync(ALL_LANES, rows.tokens, 0);
  }

  const int records = ceil_div(inputs, Record::K), row_bytes = records * X_ROW_BYTES;
  const int own_warp = uniform_warp_id();
  const int ring_bytes = stages * Record::BYTES;
  u8* ring = shared + own_warp * ring_bytes;
  u8* tile = shared + WARPS * ring_bytes;
  auto* partials = reinterpret_cast<AccumulatorPair*>(tile + tokens * row_bytes);  // [strip + warp][8 * tokens]

  const int first_strip = all_strips * block / blocks, strips = all_strips * (block + 1) / blocks - first_strip;
  const size_t earlier_strips = rows.expert * all_strips;
  const auto run_start = [&](int warp) { return strips * records * warp / WARPS; };
  const int start = run_start(own_warp), count = run_start(own_warp + 1) - start;
  const u8* next = weights + ((earlier_strips + first_strip) * records + start) * Record::BYTES + lane_id() * 16;

  // The weights depend on nothing, so they load while the input is computed, copied and normalized.
#pragma unroll 1
  for (int i = 0; i < stages; ++i) {
    if (i < count) fetch_record(ring + i * Record::BYTES, next);
    commit_copies();
  }
  if (!QUANTIZED_INPUT && !x && 32 * threadIdx.x < inputs) prefetch(gain + 32 * threadIdx.x);
  const InputLoader input(tile, row_bytes, tokens, inputs);
  input.pad();
  wait_for_inputs();
  if (count <= stages) let_next_start();
  if (QUANTIZED_INPUT || x) input.copy(x + size_t(rows.first) * inputs);
  else input.norm(residual, row_indices + rows.first, gain, epsilon, reinterpret_cast<float*>(partials));
  __syncthreads();

  const int x_row = min(lane_id() % 8, tokens - 1);  // the mma's spare columns repeat the last token
  int strip = start / records, record = start % records;
  int stage = 0;  // in bytes
  Accumulator sums[1][1][4] = {};
  for (int i = 0; i < count; ++i) {
    wait_for_record(stages);
    if (TIER == 70 && !QUANTIZED_INPUT && tokens == 1)
      multiply_one_token(sums[0][0], ring + stage, tile + record * X_ROW_BYTES);
    else
      multiply_records(sums, ring + stage, tile + record * X_ROW_BYTES, x_row, row_bytes);
    __syncwarp();
    if (i + stages < count) fetch_record(ring + stage, next);
    if (i + stages + 1 == count) let_next_start();
    commit_copies();
    stage = stage + Record::BYTES == ring_bytes ? 0 : stage + Record::BYTES;

    if (++record == records || i + 1 == count) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int token = lane_id() % 4 * 2 + j;
        AccumulatorPair* own = partials + (strip + own_warp) * 8 * tokens;
        if (token < tokens) own[sum_index(token, lane_id() / 4, tokens)] = {sums[0][0][j], sums[0][0][j + 2]};
        sums[0][0][j] = sums[0][0][j + 2] = 0;
      }
      ++strip, record = 0;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < strips * tokens * 8; i += THREADS) {
    const int pair = i % 8, strip = i / 8 % strips, token = i / 8 / strips;
    const int channel = (first_strip + strip) * STRIP + 2 * pair;
    if (channel >= outputs) continue;
    AccumulatorPair sum = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
      if (max(run_start(warp), strip * records) < min(run_start(warp + 1), (strip + 1) * records))
        sum = sum + partials[(strip + warp) * 8 * tokens + sum_index(token, pair, tokens)];
    const int row = rows.first + token;
    const ChannelTerms terms = ChannelTerms::of(scales + earlier_strips * STRIP, bias, channel);
    const float2 values = terms.applied(sum, QUANTIZED_INPUT ? token_scales[row] : 1);
    with_writer(epilogue, out, [&](auto write) { write(pair_index(row, channel, outputs), values); });
  }
}
