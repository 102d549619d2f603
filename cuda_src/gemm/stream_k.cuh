// How a GEMM's work is cut into tiles and shared between blocks, and how a tile is finished.
//
// A tile is STRIP_WARPS x TOKEN_WARPS warps, each with WARP_STRIPS strips and WARP_TILES tiles of eight tokens.
// Tiles are numbered along the tokens first, so that those which share weights run together. But they go through all
// the channels for one band of tokens before the next, or each wave would read all of a long x from DRAM again.
// CUTLASS calls this a threadblock swizzle.
//
//                 tokens ->
//     channels    0  1  2 | 6  7      in bands of three
//                 3  4  5 | 8  9
//
// The first `whole` blocks are data-parallel, a tile each. The others split the rest equally, record by record, as in
// Stream-K (Osama et al., 2023, arXiv:2301.03598). The last to finish a part of a tile does the fix-up: it adds all
// the parts, in order.
//
//     tiles    |---- 0 ----|---- 1 ----|---- 2 ----|---- 3 ----|---- 4 ----|
//     blocks   |---- 0 ----|---- 1 ----|-- 2 ---|-- 3 ---|-- 4 ---|-- 5 ---|   whole = 2
//
// Only the device knows how many expert tiles are in use. The grid is for the most, and spare blocks exit.
#pragma once
#include "gemm/matmul.cuh"

constexpr int THREADS = 32 * STRIP_WARPS * TOKEN_WARPS;
constexpr int BLOCK_STRIPS = STRIP_WARPS * WARP_STRIPS, BLOCK_TOKENS = TOKEN_WARPS * WARP_TILES * 8;
constexpr u32 BAND = 2048 / BLOCK_TOKENS;  // in tiles

using Sums = Accumulator[WARP_STRIPS][WARP_TILES][4];

struct Shape {
  int tokens, inputs, outputs;
  const ExpertTile* expert_tiles;
  u32 across;  // tiles along the tokens

  DEVICE u32 records() const { return ceil_div(inputs, Record::K); }
  DEVICE u32 strips() const { return ceil_div(outputs, STRIP); }
  DEVICE u32 down() const { return ceil_div(outputs, BLOCK_STRIPS * STRIP); }  // tiles along the channels
  DEVICE u32 tiles() const { return across * down(); }

  // A tile's place, x across and y down. A fetcher runs one tile past the last, which stays in the last band.
  DEVICE uint2 place(u32 tile) const {
    const u32 first = min(tile / down(), across - 1) / BAND * BAND, width = min(across - first, BAND);
    const u32 in_band = tile - first * down();
    return {first + in_band % width, in_band / width};
  }

  DEVICE int first_strip(u32 tile) const { return place(tile).y * BLOCK_STRIPS; }

  // From the tile's first row to the end of x, or of its expert tile.
  DEVICE ExpertTile rows(u32 tile) const {
    u32 index = place(tile).x;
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

// Partial sums pass between blocks in float4s, whatever their type.
constexpr bool INTEGER_SUMS = Accumulator(0.5f) == 0;
DEVICE float to_bits(Accumulator sum) { return INTEGER_SUMS ? __int_as_float(sum) : sum; }
DEVICE Accumulator from_bits(float x) { return INTEGER_SUMS ? Accumulator(__float_as_int(x)) : Accumulator(x); }

constexpr int FRAGMENTS = WARP_STRIPS * WARP_TILES;  // float4s in a thread's sums

// Add the parts from `next` on, in order, with one trip to L2 for COUNT of them.
// No test may stand between the loads, so spare ones repeat the last.
template <int COUNT, class PartOf>
DEVICE void add_parts(Sums& sums, PartOf part_of, u32 next, u32 last) {
#pragma unroll
  for (int i = 0; i < COUNT * FRAGMENTS; ++i) {
    const int f = i % FRAGMENTS;
    Accumulator(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
    const float4 part = load_coherent(part_of(min(next + i / FRAGMENTS, last)) + f * THREADS);
    if (i < FRAGMENTS || next + i / FRAGMENTS <= last)
      c[0] += from_bits(part.x), c[1] += from_bits(part.y), c[2] += from_bits(part.z), c[3] += from_bits(part.w);
  }
}

// Publish this block's part of a tile that blocks [first, last] share. In the last of them to do so, replace the
// sums with the total and return true.
DEVICE bool fix_up(Sums& sums, u32 own, u32 first, u32 last, float* partials, u32* counters) {
  const auto part_of = [&](u32 block) {
    return reinterpret_cast<float4*>(partials) + (2 * block + (block == first)) * FRAGMENTS * THREADS + threadIdx.x;
  };
  // The first two parts commute, so their owners start from their own. The others start from -0, which changes no bit.
  const bool keeps_own = own <= first + 1;
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    Accumulator(&c)[4] = sums[f / WARP_TILES][f % WARP_TILES];
    part_of(own)[f * THREADS] = {to_bits(c[0]), to_bits(c[1]), to_bits(c[2]), to_bits(c[3])};
    if (!keeps_own) c[0] = c[1] = c[2] = c[3] = Accumulator(-0.0f);
  }
  if (!last_to_arrive(counters + first, last - first + 1)) return false;

  constexpr int SPARE_FLOAT4S = RESIDENT > 1 || TIER < 80 ? 16 : 32;  // registers that the main loop has freed
  constexpr int AT_ONCE = FRAGMENTS >= SPARE_FLOAT4S ? 1 : FRAGMENTS <= 4 ? 16 / FRAGMENTS : SPARE_FLOAT4S / FRAGMENTS;
  const auto other = [&](u32 block) { return part_of(keeps_own && block == own ? first : block); };
  u32 next = first + keeps_own;
#pragma unroll 1
  for (; next + (AT_ONCE > 1) <= last; next += AT_ONCE) add_parts<AT_ONCE>(sums, other, next, last);
  if (AT_ONCE > 1 && next == last) add_parts<1>(sums, other, next, last);
  return true;
}

// A token at a time, so that its test and its address are shared by all the warp's strips.
template <class Write>
DEVICE void write_sums(const Sums& sums, Write write, const float* bias, const float* scales, int earlier_channels,
                       const float* token_scales, int first_token, int tokens, int first_channel, int outputs) {
  const int channel = first_channel + lane_id() / 4 * 2;
  ChannelTerms terms[WARP_STRIPS];
#pragma unroll
  for (int s = 0; s < WARP_STRIPS; ++s)
    terms[s] = ChannelTerms::of(scales, bias, earlier_channels + min(channel + s * STRIP, outputs - 2));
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

// The kernel's arguments that only the end of a tile needs.
struct Output {
  const float *bias, *scales, *token_scales;
  int epilogue;
  void* out;
  float* partials;
  u32* counters;
};

// After this block's last `record` of a tile: do the fix-up if the tile is shared, and write it if it is complete.
// Its place is worked out only now, since the largest tile has no registers to keep it in.
DEVICE void finish_tile(Sums& sums, const Shape& shape, const Partition& partition, u32 record, int warp_strip,
                        int warp_token, const Output& to) {
  const u32 records = shape.records(), tile = partition.first_tile + record / records;
  const u32 tile_start = record / records * records;
  const u32 first = partition.owner(tile_start), last = partition.owner(tile_start + records - 1);
  if (first < last && !fix_up(sums, partition.own, first, last, to.partials, to.counters)) return;
  const ExpertTile rows = shape.rows(tile);
  const int earlier_channels = rows.expert * shape.strips() * STRIP;
  // Through a shuffle, or the activation's constants would be worked out early, and kept through the main loop.
  with_writer(__shfl_sync(ALL_LANES, to.epilogue, 0), to.out, [&](auto write) {
    write_sums(sums, write, to.bias, to.scales, earlier_channels, to.token_scales, rows.first + warp_token,
               rows.first + rows.tokens, (shape.first_strip(tile) + warp_strip) * STRIP, shape.outputs);
  });
}
