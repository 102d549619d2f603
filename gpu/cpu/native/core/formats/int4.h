// 4-bit weights, times activations that are quantized to 8 bits block by block.
//
//   strip   for each group: Half scales[2][LANES], u8 zeros[LANES], u32 codes[group / 8][2][LANES]
//           Byte b of a word has input b in its low nibble and input 4 + b in its high one.
//           A byte of zeros has the first vector's in its low nibble.
//   Repack  AWQ's values u32 [inputs][count / 8], scales Half [groups][count] and zeros u32 [groups][count / 8]
#pragma once

#include "../tiles.h"
#include "blocks.h"

constexpr int GROUP_HEADER = 5 * LANES;

// Where one input's weights lie in any int4 strip.
struct Int4Offsets {
  int32_t header, words;  // bytes to its group's scales, and to the first output's word
  int32_t shift;          // within a word

  static Int4Offsets of(int input, int group) {
    const int header = input / group * (GROUP_HEADER + group * LANES);
    return {header, header + GROUP_HEADER + input % group / 8 * 4 * STRIP, shift_of(input % 8)};
  }

  static constexpr int shift_of(int of_eight) { return of_eight % 4 * 8 + of_eight / 4 * 4; }
};

// sum of scale * (code - zero) * x = scale * (sum of code * x) - scale * zero * (sum of x), with x in 8 bits.
// A prepared input is its blocks, and then its outliers.
struct Int4 {
  static constexpr int MAX_TOKENS = REGISTERS / 4;

  struct LocatedOutlier {
    Int4Offsets offsets;
    float value;
  };

  static void repack(const Repack& piece, int64_t from, int64_t to) {
    static constexpr int SHIFTS[8] = {0, 16, 4, 20, 8, 24, 12, 28};  // of each output in one of AWQ's words
    Repack::Target targets[128];
    for (int64_t own = from; own < to; own++) targets[own - from] = piece.target_of(own);
    for (int64_t input = 0; input < piece.matrix.inputs; input += 8) {
      int64_t group = input / piece.matrix.group, within = input % piece.matrix.group;
      const auto [header, first_word, _] = Int4Offsets::of(input, piece.matrix.group);
      const uint8_t* scales = piece.scales + group * piece.scales_stride;
      const uint8_t* zeros = piece.zeros + group * piece.zeros_stride;
      for (int64_t own = from; own < to; own += 8) {
        uint32_t words[8] = {};
        UNROLL for (int row = 0; row < 8; row++) {
          uint32_t word = load<uint32_t>(piece.values + (input + row) * piece.stride + own / 2);
          for (int each = 0; each < 8; each++)
            words[each] |= (word >> SHIFTS[each] & 15) << Int4Offsets::shift_of(row);
        }
        for (int each = 0; each < 8; each++) {
          auto [strip, column] = targets[own - from + each];
          store(strip + first_word + 4 * column, words[each]);
          if (within) continue;
          uint32_t zero = load<uint32_t>(zeros + own / 2) >> SHIFTS[each] & 15;
          store(strip + header + 2 * column, load<Half>(scales + 2 * (own + each)));
          strip[header + 2 * STRIP + column % LANES] |= zero << column / LANES * 4;
        }
      }
    }
  }

  static int64_t input_bytes(const Matrix& matrix) {
    return matrix.inputs / BLOCK * sizeof(Block) + OUTLIERS * sizeof(LocatedOutlier);
  }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    Outlier outliers[OUTLIERS];
    quantize_per_block(input, matrix.inputs, matrix.group, (Block*)out, outliers);
    auto* located = (LocatedOutlier*)((Block*)out + matrix.inputs / BLOCK);
    for (auto [input, value] : outliers) *located++ = {Int4Offsets::of(input, matrix.group), value};
  }

  template <int TOKENS>
  static void tile(const Matrix& matrix, Tile tile) {
    const uint8_t* weights = tile.strip;
    const int64_t blocks = matrix.inputs / BLOCK, group_blocks = matrix.group / BLOCK;
    Floats sums[TOKENS][2] = {};
    for (int64_t block = 0; block < blocks;) {
      const Floats scales[2] = {floats((const Half*)weights), floats((const Half*)weights + LANES)};
      const Words zeros = widen(weights + 2 * STRIP);
      weights += GROUP_HEADER;
      tile.prefetch.address += tile.prefetch.pace * GROUP_HEADER / 64;
      for (int64_t stop = block + group_blocks; block < stop; block++) {
        Dot dots[TOKENS][2] = {};
        UNROLL for (int quad = 0; quad < BLOCK / 4; quad += 2, weights += 4 * STRIP) {
          Words first = load<Words>(weights), second = load<Words>(weights + 4 * LANES);
          tile.prefetch.advance<4 * STRIP>();
          dot_quad(dots, first & NIBBLES, second & NIBBLES, tile, block, quad);
          dot_quad(dots, first >> 4 & NIBBLES, second >> 4 & NIBBLES, tile, block, quad + 1);
        }
        EACH_SUM(token, side) {
          Floats scale = scales[side] * tile.block(token, block).scale;
          sums[token][side] = fma(to_floats(total(dots[token][side])), scale, sums[token][side]);
        }
      }
      EACH_SUM(token, side) {
        Floats offset = -scales[side] * to_floats((Ints)(zeros >> 4 * side & 15));
        sums[token][side] = fma(offset, splat(tile.block(token, block - 1).sum), sums[token][side]);
      }
    }
    put_sums(sums, tile);
    add_outliers(tile, TOKENS, blocks);
  }

  [[gnu::noinline]] static void add_outliers(const Tile& tile, int tokens, int64_t blocks) {
    for (int token = 0; token < tokens; token++) {
      UNROLL for (int side = 0; side < 2; side++) {
        Floats sums = floats(tile.sums[token] + side * LANES);
        UNROLL for (int each = 0; each < OUTLIERS; each++) {
          const auto [offsets, value] = ((const LocatedOutlier*)&tile.block(token, blocks))[each];
          Words codes = load<Words>(tile.strip + offsets.words + side * 4 * LANES) >> offsets.shift & 15;
          Floats scales = floats((const Half*)(tile.strip + offsets.header) + side * LANES);
          sums = fma(to_floats((Ints)codes), scales * value, sums);
        }
        put(tile.sums[token] + side * LANES, sums);
      }
    }
  }

  static void dequantize(const Matrix& matrix, const uint8_t* strip, int64_t column, float* out) {
    const int side = column / LANES, lane = column % LANES;
    for (int64_t input = 0; input < matrix.inputs; input++) {
      const auto [header, words, shift] = Int4Offsets::of(input, matrix.group);
      const int code = load<uint32_t>(strip + words + 4 * column) >> shift & 15;
      const int zero = strip[header + 2 * STRIP + lane] >> 4 * side & 15;
      out[input] = (code - zero) * floats((const Half*)(strip + header) + side * LANES)[lane];
    }
  }
};

EXPORT_FORMAT(int4, Int4)
