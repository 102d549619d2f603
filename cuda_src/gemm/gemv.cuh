// The parts of a GEMV, for gemv.cu and the experts' fused kernels.
//
// A block owns a run of whole strips, which is one run of records. Each warp streams an equal part of it through a
// ring of its own, so nothing in the main loop makes warps wait for each other. Their sums are added in warp order.
//
//     strips   |------- 0 -------|------- 1 -------|------- 2 -------|
//     warps    |---- 0 ----|---- 1 -----|---- 2 -----|----- 3 -------|
//     sums     |     0     |  1  |  2   |     3    |4|       5       |   index = strip + warp
//
// Shared memory holds the rings, of 2 to 4 records each, then the input, then the sums.
#pragma once
#include "common/norm.cuh"
#include "gemm/matmul.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS;

// This block's place, when some matmuls of `all_strips` each share the grid equally.
struct BlockShare {
  u32 all_strips, matmul;
  u32 block, blocks;  // of that matmul
  bool idle;          // the blocks left over

  DEVICE static BlockShare of(u32 matmuls, u32 all_strips) {
    const u32 blocks = min(gridDim.x / max(matmuls, 1u), all_strips), matmul = blockIdx.x / blocks;
    return {all_strips, matmul, blockIdx.x - matmul * blocks, blocks, matmul >= matmuls};
  }

  DEVICE static BlockShare all(u32 all_strips) { return {all_strips, 0, blockIdx.x, gridDim.x, false}; }

  DEVICE int first_strip() const { return all_strips * block / blocks; }
  DEVICE int strips() const { return all_strips * (block + 1) / blocks - first_strip(); }
};

// This warp's place, when the block is divided into equal teams.
struct Team {
  int warps, index, member;
  bool idle;  // the warps left over

  DEVICE static Team of(int teams, int warp) {
    const int warps = WARPS / teams, index = warp / warps;
    return {warps, index, warp - index * warps, index >= teams};
  }

  DEVICE static Team all() { return {WARPS, 0, uniform_warp_id(), false}; }
};

// How some warps split the records of a run of strips, and where they leave their partial sums.
struct Split {
  int warps, strips, records, tokens;

  DEVICE int start(int warp) const { return strips * records * warp / warps; }
  DEVICE int sum_count() const { return (strips + warps) * 8 * tokens; }

  // A warp's sums for one strip: 8 pairs of channels for each token.
  DEVICE int first_sum(int warp, int strip) const { return (strip + warp) * 8 * tokens; }

  // Among those, the even tokens come first, so that what a warp stores at once is contiguous.
  DEVICE int sum_index(int token, int pair) const {
    const int even = (tokens + 1) / 2;
    return token % 2 ? 8 * even + pair * (tokens - even) + token / 2 : pair * even + token / 2;
  }

  DEVICE AccumulatorPair total(const AccumulatorPair* partials, int strip, int token, int pair) const {
    AccumulatorPair sum = {};
#pragma unroll
    for (int warp = 0; warp < warps; ++warp)
      if (max(start(warp), strip * records) < min(start(warp + 1), (strip + 1) * records))
        sum = sum + partials[first_sum(warp, strip) + sum_index(token, pair)];
    return sum;
  }
};

// A warp's part of a split, and the ring that it passes through. The depth is an argument, so that a launch can leave
// room for the next one.
struct WarpStream {
  Split split;
  int warp, start, count;  // within the split
  u8* ring;
  int stages;
  const u8* next;  // this lane's first 16 bytes of the record to fetch

  DEVICE WarpStream(Split split, Team team, u8* shared, int stages)
      : split(split), warp(team.member), start(split.start(warp)), count(team.idle ? 0 : split.start(warp + 1) - start),
        ring(shared + (team.index * team.warps + warp) * stages * Record::BYTES), stages(stages) {}

  DEVICE static u8* past_rings(u8* shared, int stages) { return shared + WARPS * stages * Record::BYTES; }

  DEVICE void fetch(u8* stage) {
#pragma unroll
    for (int i = 0; i < Record::BYTES; i += 512)
      if (i + 512 <= Record::BYTES || lane_id() < Record::BYTES % 512 / 16)
        copy_async(stage + i + lane_id() * 16, next + i);
    next += Record::BYTES;
  }

  // Start the copies into every stage, for a split that begins at `first_strip`.
  DEVICE void fill(const u8* weights, size_t first_strip) {
    next = weights + (first_strip * split.records + start) * Record::BYTES + lane_id() * 16;
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      if (i < count) fetch(ring + i * Record::BYTES);
      commit_copies();
    }
  }

  // If so, `fill` fetches the last record, and the caller lets the next kernel start. If not, `multiply` does both.
  DEVICE bool fits_ring() const { return count <= stages; }

  DEVICE void wait_for_oldest() const {
    if (stages == 4) wait_copies<3>();
    else if (stages == 3) wait_copies<2>();
    else wait_copies<1>();
    __syncwarp();
  }

  DEVICE void multiply(const u8* tile, AccumulatorPair* partials) {
    const int tokens = split.tokens, records = split.records;
    const int x_row = min(lane_id() % 8, tokens - 1);  // the mma's spare columns repeat the last token
    int strip = start / records, record = start % records;
    int stage = 0;  // in bytes
    Accumulator sums[1][1][4] = {};
    for (int i = 0; i < count; ++i) {
      wait_for_oldest();
      if (TIER == 70 && !QUANTIZED_INPUT && tokens == 1)
        multiply_one_token(sums[0][0], ring + stage, tile + record * X_ROW_BYTES);
      else
        multiply_records(sums, ring + stage, tile + record * X_ROW_BYTES, x_row, records * X_ROW_BYTES);
      __syncwarp();
      if (i + stages < count) fetch(ring + stage);
      if (i + stages + 1 == count) let_next_start();
      commit_copies();
      stage = stage + Record::BYTES == stages * Record::BYTES ? 0 : stage + Record::BYTES;

      if (++record == records || i + 1 == count) {
        AccumulatorPair* own = partials + split.first_sum(warp, strip);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int token = lane_id() % 4 * 2 + j;
          if (token < tokens) own[split.sum_index(token, lane_id() / 4)] = {sums[0][0][j], sums[0][0][j + 2]};
          sums[0][0][j] = sums[0][0][j + 2] = 0;
        }
        ++strip, record = 0;
      }
    }
  }
};

// A thread's part in filling one row of a swizzled tile with an input. A team of warps takes each row.
struct InputLoader {
  u8* tile;
  int row, row_bytes, inputs;
  Team team;
  int first, stride;  // of this thread's chunks

  DEVICE InputLoader(u8* tile, int row, int row_bytes, int inputs, Team team)
      : tile(tile), row(row), row_bytes(row_bytes), inputs(inputs), team(team), first(team.member * 32 + lane_id()),
        stride(team.warps * 32) {}

  DEVICE int chunks() const { return team.idle ? 0 : inputs / 8; }
  DEVICE uint4* address(int chunk) const { return reinterpret_cast<uint4*>(tile + swizzled(row, chunk, row_bytes)); }

  // The last record's spare inputs must be zeros, since a zero weight does not cancel a NaN.
  DEVICE void pad() const {
    if (!team.idle && chunks() + first < row_bytes / 16) *address(chunks() + first) = {0, 0, 0, 0};
  }

  // Through registers, since a wait for a background copy would also wait for all the weights ahead of it.
  DEVICE void copy(const half* x, size_t source) const {
    const uint4* values = reinterpret_cast<const uint4*>(x + source * inputs);
#pragma unroll 1
    for (int chunk = first; chunk < chunks(); chunk += 4 * stride) {
      uint4 held[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (chunk + i * stride < chunks()) held[i] = values[chunk + i * stride];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (chunk + i * stride < chunks()) *address(chunk + i * stride) = held[i];
    }
  }

  // The whole block must call it. It borrows `room` for a float from each warp.
  DEVICE void norm(const float* residual, size_t source, const float* gain, float epsilon, void* room) const {
    float* scratch = static_cast<float*>(room);
    const Floats8* values = reinterpret_cast<const Floats8*>(residual + source * inputs);
    const Floats8* gains = reinterpret_cast<const Floats8*>(gain);
    const Floats8 first_gain = gains[first < chunks() ? first : 0];  // asked for before the barrier
    float squares = 0;
#pragma unroll 2
    for (int chunk = first; chunk < chunks(); chunk += stride) squares = add_squares(squares, values[chunk]);
    squares = warp_reduce(squares, Sum());
    if (lane_id() == 0) scratch[warp_id()] = squares;
    __syncthreads();

    const bool holds = lane_id() < team.warps && !team.idle;
    squares = warp_reduce(holds ? scratch[team.index * team.warps + lane_id()] : 0.0f, Sum());
    const float scale = inverse_rms(squares, inputs, epsilon);
    if (first < chunks()) *address(first) = normalised(values[first], scale, first_gain);
#pragma unroll 2
    for (int chunk = first + stride; chunk < chunks(); chunk += stride)
      *address(chunk) = normalised(values[chunk], scale, gains[chunk]);
  }
};
