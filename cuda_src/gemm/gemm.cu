// GEMM: out = x * W^T for any number of tokens. Bound by reading W up to about 50 tokens, and by the tensor cores
// from there, where each weight is dequantized once for all of a warp's tokens.
//
//   x             half  [tokens][inputs]
//   weights       records (records.cuh)
//   out           as `epilogue` says (epilogue.cuh)
//   partials      f32   [Stream-K blocks][2][a tile's sums]   of the tile that a block ends, and the one it begins
//   counters      u32   [Stream-K blocks]                     for the tile that a block begins
//   scales        f32   [strips][16]   for a QUANTIZED_INPUT, with `token_scales`
//   expert_tiles  ExpertTile           or null. With them it is a grouped GEMM: `weights` and `scales` have each
//                                      expert's strips in turn, x and `out` have sorted rows, and `tokens` is the
//                                      most in an expert tile.
//
// Work:   a tile is STRIP_WARPS x TOKEN_WARPS warps, each with WARP_STRIPS strips and WARP_TILES tiles of eight
//         tokens. Tiles are numbered along the tokens first, so that those which share weights run together.
//         The first `whole` blocks are data-parallel, a tile each. The others split the rest equally, record by
//         record, as in Stream-K (Osama et al., 2023, arXiv:2301.03598). The last to finish a part of a tile does the
//         fix-up: it adds all the parts, in order.
//
//             tiles    |---- 0 ----|---- 1 ----|---- 2 ----|---- 3 ----|---- 4 ----|
//             blocks   |---- 0 ----|---- 1 ----|-- 2 ---|-- 3 ---|-- 4 ---|-- 5 ---|   whole = 2
//
//         Only the device knows how many expert tiles are in use. The grid is for the most, and spare blocks exit.
// Shared: a ring of STAGES stages. Each holds one record's inputs for every token, then a record of every strip.
// Early:  the ring's first weights are fetched before the wait, unless a router selects them.
// Needs:  inputs % 8 == 0, and without expert tiles, a record for each block.
#include "gemm/matmul.cuh"

constexpr int THREADS = 32 * STRIP_WARPS * TOKEN_WARPS;
constexpr int BLOCK_STRIPS = STRIP_WARPS * WARP_STRIPS, BLOCK_TOKENS = TOKEN_WARPS * WARP_TILES * 8;
constexpr int X_BYTES = BLOCK_TOKENS * X_ROW_BYTES;
constexpr int STAGE_BYTES = X_BYTES + BLOCK_STRIPS * Record::BYTES;
static_assert(STAGE_BYTES % 128 == 0, "the swizzle needs every stage to start in bank 0");

using Sums = Accumulator[WARP_STRIPS][WARP_TILES][4];

struct Shape {
  int tokens, inputs, outputs;
  const ExpertTile* expert_tiles;
  u32 across;  // tiles along the tokens

  DEVICE u32 records() const { return ceil_div(inputs, Record::K); }
  DEVICE u32 strips() const { return ceil_div(outputs, STRIP); }
  DEVICE u32 tiles() const { return across * ceil_div(outputs, BLOCK_STRIPS * STRIP); }
  DEVICE int first_strip(u32 tile) const { return tile / across * BLOCK_STRIPS; }

  // From the tile's first row to the end of x, or of its expert tile.
  DEVICE ExpertTile rows(u32 tile) const {
    u32 index = tile % across;
    ExpertTile all = {0, 0, tokens};
    if (expert_tiles) {
      const u32 each = ceil_div(tokens, BLOCK_TOKENS);
      all = expert_tiles[index / each], index %= each;
    }
    const int skipped = index * BLOCK_TOKENS;
    return {all.expert, all.first + skipped, all.tokens - skipped};
  }
};

// The records of the tiles from `first_tile` on, laid end to end and cut between `blocks`, of which this is `own`.
struct Partition {
  u32 first_tile, records, blocks, own;

  DEVICE static Partition of(Shape shape, u32 whole) {
    u32 stream_k = gridDim.x - whole;
    if (shape.expert_tiles) whole = min(whole, (max(shape.tiles() / stream_k, 1u) - 1) * stream_k);
    if (blockIdx.x < whole) return {blockIdx.x, shape.records(), 1, 0};
    const u32 records = (shape.tiles() - whole) * shape.records();
    if (shape.expert_tiles) stream_k = min(stream_k, (records + 1) / 2);
    return {whole, records, stream_k, blockIdx.x - whole};
  }

  DEVICE u32 start(u32 block) const { return records * block / blocks; }
  DEVICE u32 owner(u32 record) const { return ((record + 1) * blocks - 1) / records; }
};

// One thread's part in filling the stages, a record at a time, through the end of one tile and on into the next.
struct StageFetcher {
  static constexpr int ROW_CHUNKS = X_ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
  static constexpr int STRIP_THREADS = THREADS / BLOCK_STRIPS;
  static_assert(ROWS_AT_ONCE % 8 == 0, "a thread keeps one swizzle");

  const half* x;
  const u8* weights;
  const Shape& shape;
  u32 tile, record;
  int row, rows;  // this thread's first, and the count from there to the end
  u32 strip;      // the first record of the strip that it helps to fetch

  DEVICE void enter(u32 new_tile, u32 new_record) {
    tile = new_tile, record = new_record;
    const ExpertTile own = shape.rows(tile);
    row = own.first + threadIdx.x / ROW_CHUNKS, rows = own.tokens - threadIdx.x / ROW_CHUNKS;
    // Strips past the end repeat the last one, and their sums are dropped.
    const u32 wanted = shape.first_strip(tile) + threadIdx.x / STRIP_THREADS;
    strip = (own.expert * shape.strips() + min(wanted, shape.strips() - 1)) * shape.records();
  }

  DEVICE void advance() {
    if (++record == shape.records()) enter(tile + 1, 0);
  }

  DEVICE void fetch_weights(u8* stage) const {
    const int lead = threadIdx.x % STRIP_THREADS * 16;
    u8* to = stage + X_BYTES + threadIdx.x / STRIP_THREADS * Record::BYTES + lead;
    const u8* from = opaque(weights + size_t(strip + record) * Record::BYTES + lead);
#pragma unroll
    for (int i = 0; i < Record::BYTES; i += STRIP_THREADS * 16)
      if (i + STRIP_THREADS * 16 <= Record::BYTES || i + lead < Record::BYTES) copy_async(to + i, from + i);
  }

  // Rows past the last token keep stale bytes, which reach no other token's sums.
  // Inputs past the end must be zeros, since a zero weight does not cancel a NaN.
  DEVICE void fetch_inputs(u8* stage) const {
    if (ROWS_AT_ONCE > BLOCK_TOKENS && threadIdx.x / ROW_CHUNKS >= BLOCK_TOKENS) return;
    const int chunk = threadIdx.x % ROW_CHUNKS, k = record * Record::K + chunk * 8;
    u8* to = stage + swizzled(threadIdx.x / ROW_CHUNKS, chunk, X_ROW_BYTES);
    const half* from = x + size_t(row) * shape.inputs + (k < shape.inputs ? k : 0);
#pragma unroll
    for (int i = 0; i < BLOCK_TOKENS; i += ROWS_AT_ONCE)
      if (i < rows) copy_async_or_zero(to + i * X_ROW_BYTES, from + i * shape.inputs, k < shape.inputs);
  }
};

// Partial sums pass between blocks in float4s, whatever their type.
constexpr bool INTEGER_SUMS = Accumulator(0.5f) == 0;
DEVICE float to_bits(Accumulator sum) { return INTEGER_SUMS ? __int_as_float(sum) : sum; }
DEVICE Accumulator from_bits(float x) { return INTEGER_SUMS ? Accumulator(__float_as_int(x)) : Accumulator(x); }

// Publish this block's part of a tile that blocks [first, last] share. In the last of them to do so, replace the
// sums with the total and return true.
DEVICE bool fix_up(Sums& sums, u32 own, u32 first, u32 last, float* partials, u32* counters) {
  constexpr int FRAGMENTS = WARP_STRIPS * WARP_TILES;
  const auto part_of = [&](u32 block) {
    return reinterpret_cast<float4*>(partials) + (2 * block + (block == first)) * FRAGMENTS * THREADS + threadIdx.x;
  };
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    Accumulator(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
    part_of(own)[f * THREADS] = {to_bits(c[0]), to_bits(c[1]), to_bits(c[2]), to_bits(c[3])};
    c[0] = c[1] = c[2] = c[3] = 0;
  }
  if (!last_to_arrive(counters + first, last - first + 1)) return false;

  // Small parts are fetched four to a trip to L2. No test may stand between the loads, so spare ones repeat the last.
  constexpr int AT_ONCE = FRAGMENTS <= 2 ? 4 : 1;
#pragma unroll 1
  for (u32 block = first; block <= last; block += AT_ONCE) {
#pragma unroll
    for (int i = 0; i < AT_ONCE * FRAGMENTS; ++i) {
      const int f = i % FRAGMENTS;
      Accumulator(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
      float4 part = load_coherent(part_of(min(block + i / FRAGMENTS, last)) + f * THREADS);
      if (i >= FRAGMENTS && block + i / FRAGMENTS > last) part = {0, 0, 0, 0};
      c[0] += from_bits(part.x), c[1] += from_bits(part.y), c[2] += from_bits(part.z), c[3] += from_bits(part.w);
    }
  }
  return true;
}

// A token at a time, so that its test and its address are shared by all the warp's strips.
template <class Write>
DEVICE void write_sums(const Sums& sums, Write write, const float* bias, const float* scales,
                       const float* token_scales, int first_token, int tokens, int first_channel, int outputs) {
  const int channel = first_channel + lane_id() / 4 * 2;
  ChannelTerms terms[WARP_STRIPS];
#pragma unroll
  for (int s = 0; s < WARP_STRIPS; ++s)
    terms[s] = ChannelTerms::of(scales, bias, min(channel + s * STRIP, outputs - 2));
#pragma unroll
  for (int j = 0; j < 2 * WARP_TILES; ++j) {
    const int token = first_token + j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
    if (token >= tokens) break;
    const size_t pair = pair_index(token, channel, outputs);
    const float token_scale = QUANTIZED_INPUT ? token_scales[token] : 1;
#pragma unroll
    for (int s = 0; s < WARP_STRIPS; ++s)
      if (channel + s * STRIP < outputs)
        write(pair + s * STRIP / 2, terms[s].applied({sums[s][j / 2][j % 2], sums[s][j / 2][j % 2 + 2]}, token_scale));
  }
}

// Fetch the weights of all but one stage of the ring, with a copy of the fetcher.
DEVICE void start_weights(u8* ring, StageFetcher fetcher, int records) {
#pragma unroll 1
  for (int i = 0; i < min(STAGES - 1, records); ++i, fetcher.advance()) fetcher.fetch_weights(ring + i * STAGE_BYTES);
}

// Start the copies into all but one stage of the ring.
DEVICE void fill_ring(u8* ring, StageFetcher& fetcher, int records, bool has_weights) {
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) {
    if (i < records) {
      if (!has_weights) fetcher.fetch_weights(ring + i * STAGE_BYTES);
      fetcher.fetch_inputs(ring + i * STAGE_BYTES);
      fetcher.advance();
    }
    commit_copies();
  }
}

RESIDENT_KERNEL(THREADS, RESIDENT) gemm(const half* x, const u8* weights, const float* bias, int tokens, int inputs,
                                        int outputs, int epilogue, void* out, int whole, float* partials, u32* counters,
                                        const float* scales, const float* token_scales,
                                        const ExpertTile* expert_tiles) {
  extern __shared__ __align__(128) u8 shared[];
  Shape shape = {tokens, inputs, outputs, nullptr, u32(ceil_div(tokens, BLOCK_TOKENS))};
  Partition partition = Partition::of(shape, whole);
  StageFetcher fetcher = {x, weights, shape};
  const u32 records = shape.records();
  u32 start, stop;
  const auto begin = [&] {
    start = partition.start(partition.own), stop = partition.start(partition.own + 1);
    fetcher.enter(partition.first_tile + start / records, start % records);
  };
  const bool early = OVERLAP && !expert_tiles;
  if (!expert_tiles) begin();
  if (early) start_weights(shared, fetcher, stop - start);
  wait_for_inputs();
  shape.expert_tiles = expert_tiles;
  if (expert_tiles) {
    shape.across *= in_use(expert_tiles);
    partition = Partition::of(shape, whole);
    if (partition.own >= partition.blocks) return;
    begin();
  }
  fill_ring(shared, fetcher, stop - start, early);

  const int warp = uniform_warp_id();
  const int warp_strip = warp % STRIP_WARPS * WARP_STRIPS, warp_token = warp / STRIP_WARPS * WARP_TILES * 8;
  const int x_row = warp_token + lane_id() / 16 * 8 + lane_id() % 8;
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (u32 record = start; record < stop;) {
    const bool has_tokens = TOKEN_WARPS == 1 ||
        __any_sync(ALL_LANES, warp_token < shape.rows(partition.first_tile + record / records).tokens);
    Sums sums = {};
#pragma unroll 1
    for (const u32 end = min(stop, record - record % records + records); record < end; ++record) {
      wait_copies<STAGES - 2>();
      __syncthreads();  // this stage has landed, and every warp has left the one before
      if (record + STAGES - 1 < stop) {
        fetcher.fetch_weights(shared + free_stage * STAGE_BYTES);
        fetcher.fetch_inputs(shared + free_stage * STAGE_BYTES);
        fetcher.advance();
      } else {
        let_next_start();
      }
      commit_copies();

      const u8* landed = shared + stage * STAGE_BYTES;
      if (has_tokens) multiply_records(sums, landed + X_BYTES + warp_strip * Record::BYTES, landed, x_row, X_ROW_BYTES);
      free_stage = stage;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    // Worked out only now, since the largest tile has no registers to keep them in.
    const u32 tile = partition.first_tile + (record - 1) / records, tile_start = (record - 1) / records * records;
    const u32 first = partition.owner(tile_start), last = partition.owner(tile_start + records - 1);
    if (first < last && !fix_up(sums, partition.own, first, last, partials, counters)) continue;
    const ExpertTile rows = shape.rows(tile);
    const float* own_scales = scales + rows.expert * shape.strips() * STRIP;
    with_writer(epilogue, out, [&](auto write) {
      write_sums(sums, write, bias, own_scales, token_scales, rows.first + warp_token, rows.first + rows.tokens,
                 (shape.first_strip(tile) + warp_strip) * STRIP, outputs);
    });
  }
}
