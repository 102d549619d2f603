// out = x * W^T for up to 8 tokens. Bound by reading W once, so nothing in the main loop makes warps wait
// for each other, and nothing passes between blocks.
//
//   x         half  [tokens][inputs]   or null, to take RMSNorm(residual) * gain in its place
//   residual  f32   [*][inputs]        its rows `picked`, or its first rows if that is null
//   weights   records (records.cuh)
//   out       as `epilogue` says (matmul.cuh)
//
// Work:   a block owns a run of whole strips, which is one run of records. Each warp streams an equal part
//         of it through a ring of its own, and the warps' sums are added in warp order.
//
//             strips   |------- 0 -------|------- 1 -------|------- 2 -------|
//             warps    |---- 0 ----|---- 1 -----|---- 2 -----|----- 3 -------|
//             sums     |     0     |  1  |  2   |     3    |4|       5       |   index = strip + warp
//
// Shared: the rings, then all of x, then the sums.
// Needs:  inputs % 8 == 0. STAGES records in each ring.
#include "matmul.cuh"
#include "norm.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS;
constexpr int RING_BYTES = STAGES * Record::BYTES;

// Start copying the record at `next`, which points at this lane's first 16 bytes, and step to the one after it.
DEVICE void fetch_record(u8* stage, const u8*& next) {
#pragma unroll
  for (int i = 0; i < Record::BYTES; i += 512)
    if (i + 512 <= Record::BYTES || lane_id() < Record::BYTES % 512 / 16)
      copy_async(stage + i + lane_id() * 16, next + i);
  next += Record::BYTES;
}

// A thread's share of filling shared memory with the block's input. A team of warps takes each token.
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
  DEVICE uint4* place(int chunk) const { return reinterpret_cast<uint4*>(tile + swizzled(token, chunk, row_bytes)); }

  // The last record's spare inputs must be zeros, since a zero weight does not cancel a NaN.
  DEVICE void pad() const {
    if (!idle && chunks() + first < row_bytes / 16) *place(chunks() + first) = {0, 0, 0, 0};
  }

  DEVICE void start_copy(const half* x) const {
    for (int chunk = first; chunk < chunks(); chunk += stride) copy_async(place(chunk), x + token * inputs + chunk * 8);
  }

  DEVICE void norm(const float* residual, const int* picked, const float* gain, float epsilon, float* scratch) const {
    const size_t row = picked && !idle ? picked[token] : token;
    const Floats8* values = reinterpret_cast<const Floats8*>(residual + row * inputs);
    const Floats8* gains = reinterpret_cast<const Floats8*>(gain);
    const Floats8 first_gain = gains[first < chunks() ? first : 0];  // from DRAM, so asked for before the barrier
    float squares = 0;
#pragma unroll 2
    for (int chunk = first; chunk < chunks(); chunk += stride) squares = add_squares(squares, values[chunk]);
    squares = warp_reduce(squares, Sum());
    if (lane_id() == 0) scratch[warp_id()] = squares;
    __syncthreads();

    squares = warp_reduce(lane_id() < team && !idle ? scratch[token * team + lane_id()] : 0.0f, Sum());
    const float scale = inverse_rms(squares, inputs, epsilon);
    if (first < chunks()) *place(first) = normalised(values[first], scale, first_gain);
#pragma unroll 2
    for (int chunk = first + stride; chunk < chunks(); chunk += stride)
      *place(chunk) = normalised(values[chunk], scale, gains[chunk]);
  }
};

KERNEL(THREADS) matmul_stream(const half* x, const float* residual, const int* picked, const float* gain,
                              float epsilon, const u8* weights, const float* bias, int tokens, int inputs,
                              int outputs, int epilogue, void* out) {
  extern __shared__ __align__(128) u8 shared[];
  const int records = ceil_div(inputs, Record::K), row_bytes = records * X_ROW_BYTES;
  const int own_warp = uniform_warp_id();
  u8* ring = shared + own_warp * RING_BYTES;
  u8* tile = shared + WARPS * RING_BYTES;
  float2* partials = reinterpret_cast<float2*>(tile + tokens * row_bytes);  // [strip + warp][tokens][8]

  const int all_strips = ceil_div(outputs, STRIP), first_strip = all_strips * blockIdx.x / gridDim.x;
  const int strips = all_strips * (blockIdx.x + 1) / gridDim.x - first_strip;
  const auto run_start = [&](int warp) { return strips * records * warp / WARPS; };
  const int start = run_start(own_warp), count = run_start(own_warp + 1) - start;
  const u8* next = weights + (size_t(first_strip) * records + start) * Record::BYTES + lane_id() * 16;

  // The weights depend on nothing, so they are on their way while the input lands or is normed.
  const InputLoader input(tile, row_bytes, tokens, inputs);
  if (x) input.start_copy(x);
  commit_copies();
#pragma unroll
  for (int i = 0; i < STAGES - 1; ++i) {
    if (i < count) fetch_record(ring + i * Record::BYTES, next);
    commit_copies();
  }
  if (!x) input.norm(residual, picked, gain, epsilon, reinterpret_cast<float*>(partials));
  input.pad();
  wait_copies<STAGES - 1>();
  __syncthreads();

  const int x_row = min(lane_id() % 8, tokens - 1);  // the mma's spare columns repeat the last token
  int strip = start / records, record = start % records;
  int stage = 0, free_stage = STAGES - 1;
  float sums[1][1][4] = {};
  for (int i = 0; i < count; ++i) {
    wait_copies<STAGES - 2>();
    __syncwarp();
    if (i + STAGES - 1 < count) fetch_record(ring + free_stage * Record::BYTES, next);
    commit_copies();

    multiply_records(sums, ring + stage * Record::BYTES, tile + record * X_ROW_BYTES, x_row, row_bytes);
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;

    if (++record == records || i + 1 == count) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int token = lane_id() % 4 * 2 + j;
        if (token < tokens)
          partials[((strip + own_warp) * tokens + token) * 8 + lane_id() / 4] = {sums[0][0][j], sums[0][0][j + 2]};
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
    float2 sum = {0, 0};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
      if (max(run_start(warp), strip * records) < min(run_start(warp + 1), (strip + 1) * records))
        sum = sum + partials[((strip + warp) * tokens + token) * 8 + pair];
    sum = sum + bias_of(bias, channel);
    with_writer(epilogue, out, [&](auto write) { write(pair_index(token, channel, outputs), sum); });
  }
}
