// How a GEMM's operands reach shared memory: a ring of STAGES stages. Each holds one record's inputs for every token of
// the tile, and then a record of every strip.
#pragma once
#include "gemm/stream_k.cuh"

constexpr int X_BYTES = BLOCK_TOKENS * X_ROW_BYTES;

// One thread's part in filling the stages, a record at a time, through the end of one tile and on into the next.
//
// The inputs are swizzled rows of ROW_BYTES, and in several panels if a token has more. A stage starts at a multiple of
// ALIGNMENT, and is fetched AHEAD records before its turn.
template <int ROW_BYTES, int ALIGNMENT, int AHEAD>
struct StageFetcher {
  static constexpr int STAGE_BYTES = ceil_div(X_BYTES + BLOCK_STRIPS * Record::BYTES, ALIGNMENT) * ALIGNMENT;
  static constexpr int PANEL_CHUNKS = ROW_BYTES / 16, PANEL_BYTES = BLOCK_TOKENS * ROW_BYTES;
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
    u8* to = stage + chunk / PANEL_CHUNKS * PANEL_BYTES;
    to += swizzled(threadIdx.x / ROW_CHUNKS, chunk % PANEL_CHUNKS, ROW_BYTES);
    const half* from = x + size_t(row) * shape.inputs + (k < shape.inputs ? k : 0);
#pragma unroll
    for (int i = 0; i < BLOCK_TOKENS; i += ROWS_AT_ONCE, from += u32(ROWS_AT_ONCE * shape.inputs)) {
      from = opaque(from);
      if (i < rows) copy_async_or_zero(to + i * ROW_BYTES, from, k < shape.inputs);
    }
  }

  // Fetch the weights of the first stages, with a copy of the fetcher.
  DEVICE void start_weights(u8* ring, int records) const {
    StageFetcher copy = *this;
#pragma unroll 1
    for (int i = 0; i < min(AHEAD, records); ++i, copy.advance()) copy.fetch_weights(ring + i * STAGE_BYTES);
  }

  // Start the copies into the first stages, a group for each.
  DEVICE void fill_ring(u8* ring, int records, bool has_weights) {
#pragma unroll 1
    for (int i = 0; i < AHEAD; ++i) {
      if (i < records) {
        if (!has_weights) fetch_weights(ring + i * STAGE_BYTES);
        fetch_inputs(ring + i * STAGE_BYTES);
        advance();
      }
      commit_copies();
    }
  }
};

// A block's records, [start, stop) of its partition.
struct Share {
  Partition partition;
  u32 start, stop;
};

// Find this block's share, wait for the kernel before, and fill the ring. A spare block gets no records.
// `shape` is the fetcher's, and learns of the expert tiles only after the wait, since a router writes them.
template <class Fetcher>
DEVICE Share start_block(u8* ring, Fetcher& fetcher, Shape& shape, u32 whole, const ExpertTile* expert_tiles) {
  Share share = {Partition::of(shape, whole)};
  const auto begin = [&] {
    const Partition& partition = share.partition;
    share.start = partition.start(partition.own), share.stop = partition.start(partition.own + 1);
    fetcher.enter(partition.first_tile + share.start / shape.records(), share.start % shape.records());
  };
  const bool early = OVERLAP && !expert_tiles;
  if (!expert_tiles) begin();
  if (early) fetcher.start_weights(ring, share.stop - share.start);
  wait_for_inputs();
  shape.expert_tiles = expert_tiles;
  if (expert_tiles) {
    shape.across *= in_use(expert_tiles);
    share.partition = Partition::of(shape, whole);
    if (share.partition.own >= share.partition.blocks) return share;
    begin();
  }
  fetcher.fill_ring(ring, share.stop - share.start, early);
  return share;
}
