// What the two halves of LoRA's segmented matmul share. The tables are mirrored in gpu/lora.py.
//
// Ranks go in chunks of 16, which are counted through the parts of a matrix: ranks (16, 0, 40) make four chunks.
// Only the host knows a step's adapters, and a graph freezes its grid. So the live segments share the blocks equally,
// and each cuts its work by its own adapter's ranks.
#pragma once
#include "common/threads.cuh"

constexpr int MAX_PARTS = 4, SEGMENT_ROWS = 32, BASE = -1;
constexpr int CHUNK_RANKS = 16, ROW_TILES = SEGMENT_ROWS / 8;
constexpr int COLUMN_STEP = 64;  // rows of A and parts of B are padded to this: a line of L2

struct alignas(8) Factor { int rank; float scale; };

// Rows order[first] to order[first + rows - 1] use one slot's adapter. The first segment has the `total` that are live.
struct alignas(16) Segment { int slot, first, rows, total; };

// A run of something for each part, laid end to end. Selects index it, as registers cannot be indexed.
struct Runs {
  int second, third, fourth, total;

  DEVICE static Runs of(int a, int b, int c, int d) { return {a, a + b, a + b + c, a + b + c + d}; }
  DEVICE int start(int part) const { return part == 0 ? 0 : part == 1 ? second : part == 2 ? third : fourth; }
  DEVICE int stop(int part) const { return part == MAX_PARTS - 1 ? total : start(part + 1); }
  DEVICE int length(int part) const { return stop(part) - start(part); }
  DEVICE int part_at(int index) const { return (index >= second) + (index >= third) + (index >= fourth); }
};

DEVICE int padded(int width) { return ceil_div(width, COLUMN_STEP) * COLUMN_STEP; }

// Where each part lies in a row of B.
DEVICE Runs padded_columns(int a, int b, int c, int d) { return Runs::of(padded(a), padded(b), padded(c), padded(d)); }

// A block's segment, and its place among that segment's blocks. An idle block has the base and no rows.
struct SegmentShare {
  Segment segment;
  int index, block, blocks;
  Runs chunks;

  DEVICE static SegmentShare of(const Segment* segments, const Factor* factors, int parts) {
    const int total = segments->total, blocks = gridDim.x / max(total, 1), index = blockIdx.x / blocks;
    const Segment segment = index < total ? segments[index] : Segment{BASE, 0, 0, total};
    const auto chunks = [&](int part) {
      const bool adapted = segment.slot != BASE && part < parts;
      return adapted ? ceil_div(factors[segment.slot * parts + part].rank, CHUNK_RANKS) : 0;
    };
    const int block = blockIdx.x - index * blocks;
    return {segment, index, block, blocks, Runs::of(chunks(0), chunks(1), chunks(2), chunks(3))};
  }
};

// A block of the shrink takes one group of chunks, over one split of the inputs, and leaves a `Shrunk`.
constexpr int GROUP_CHUNKS = 3, GROUP_RANKS = GROUP_CHUNKS * CHUNK_RANKS;
constexpr int SPLIT_INPUTS = 128, MAX_SPLITS = 32;  // a split is a multiple of the first

struct Shrunk { float4 at[SEGMENT_ROWS][GROUP_RANKS / 4]; };

// A chunk of those, added up over the splits, as the expand keeps it in shared memory: values * scales.
struct RankChunk {
  uint2 values[SEGMENT_ROWS][CHUNK_RANKS / 4];  // half
  float scales[SEGMENT_ROWS];
};

// A segment's block `group * splits + split` has that work. It may use `blocks`, which is at least its groups.
DEVICE int splits_of(int blocks, int chunks, int inputs) {
  const int groups = max(ceil_div(chunks, GROUP_CHUNKS), 1);
  return min(min(blocks / groups, MAX_SPLITS), ceil_div(inputs, SPLIT_INPUTS));
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
