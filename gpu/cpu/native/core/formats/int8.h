// 8-bit weights with a scale and a zero point for each output, times activations in blocks of 8 bits.
//
//   strip   float scales[2][LANES], float zeros[2][LANES], then byte codes[inputs / 4][2][LANES][4]
//           Codes and zeros are BYTE_BIAS more than the checkpoint's. The inputs are whole blocks.
//   Repack  values s8 [count][inputs], scales float [count] and zeros s8 [count]
#pragma once

#include "../tiles.h"
#include "blocks.h"

// sum of scale * (code - zero) * x = scale * (sum of code * x - zero * sum of x).
// A prepared input is its blocks, and then its outliers.
struct ChannelInt8 {
  static constexpr int MAX_TOKENS = REGISTERS / 4;
  static constexpr int HEADER = 8 * STRIP;

  static int64_t offset_of(int64_t input, int64_t column) {
    return HEADER + 4 * (input / 4 * STRIP + column) + input % 4;
  }

  static void repack(const Repack& piece, int64_t from, int64_t to) {
    for (int64_t own = from; own < to; own++) {
      auto [strip, column] = piece.target_of(own);
      store(strip + 4 * column, load<float>(piece.scales + own * piece.scales_stride));
      store(strip + 4 * (STRIP + column), float(int8_t(piece.zeros[own * piece.zeros_stride]) + BYTE_BIAS));
      const uint8_t* row = piece.values + own * piece.stride;
      for (int64_t input = 0; input < piece.matrix.inputs; input += 4)
        store(strip + offset_of(input, column), load<uint32_t>(row + input) ^ BYTE_BIAS * 0x01010101u);
    }
  }

  static int64_t input_bytes(const Matrix& matrix) {
    return matrix.inputs / BLOCK * sizeof(Block) + OUTLIERS * sizeof(Outlier);
  }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    constexpr int ONE_GROUP = 1 << 30;
    Block* blocks = (Block*)out;
    quantize_per_block(input, matrix.inputs, ONE_GROUP, blocks, (Outlier*)(blocks + matrix.inputs / BLOCK));
  }

  template <int TOKENS>
  static void tile(const Matrix& matrix, Tile tile) {
    const int64_t blocks = matrix.inputs / BLOCK;
    const uint8_t* weights = tile.strip + HEADER;
    tile.prefetch.advance<HEADER>();
    Floats sums[TOKENS][2] = {};
    for (int64_t block = 0; block < blocks; block++) {
      Ints dots[TOKENS][2] = {};
      UNROLL for (int quad = 0; quad < BLOCK / 4; quad++, weights += 4 * STRIP) {
        const Words codes[2] = {load<Words>(weights), load<Words>(weights + 4 * LANES)};
        tile.prefetch.advance<4 * STRIP>();
        EACH_SUM(token, side) {
          Words x = Words{} + load<uint32_t>(tile.block(token, block).codes + 4 * quad);
          dots[token][side] = dot_bytes(dots[token][side], codes[side], x);
        }
      }
      EACH_SUM(token, side) {
        Floats scale = splat(tile.block(token, block).scale);
        sums[token][side] = fma(to_floats(dots[token][side]), scale, sums[token][side]);
      }
    }
    put_sums(sums, tile);
    finish(tile, TOKENS, blocks);
  }

  // Adds the outliers, takes off the zero point, and scales.
  [[gnu::noinline]] static void finish(const Tile& tile, int tokens, int64_t blocks) {
    for (int token = 0; token < tokens; token++) {
      UNROLL for (int side = 0; side < 2; side++) {
        const float* header = (const float*)tile.strip + side * LANES;
        Floats sums = floats(tile.sums[token] + side * LANES);
        UNROLL for (int each = 0; each < OUTLIERS; each++) {
          const auto [input, value] = ((const Outlier*)&tile.block(token, blocks))[each];
          const Words codes = load<Words>(tile.strip + offset_of(input & ~3, side * LANES));
          const Ints own = (Ints)((codes ^ BYTE_BIAS * 0x01010101u) << (24 - 8 * (input & 3))) >> 24;
          sums = fma(to_floats(own + BYTE_BIAS), splat(value), sums);
        }
        sums = fma(floats(header + STRIP), splat(-tile.block(token, blocks - 1).sum), sums);
        put(tile.sums[token] + side * LANES, sums * floats(header));
      }
    }
  }

  static void dequantize(const Matrix& matrix, const uint8_t* strip, int64_t column, float* out) {
    const float scale = load<float>(strip + 4 * column), zero = load<float>(strip + 4 * (STRIP + column));
    for (int64_t input = 0; input < matrix.inputs; input++)
      out[input] = (int8_t(strip[offset_of(input, column)] ^ BYTE_BIAS) + BYTE_BIAS - zero) * scale;
  }
};

EXPORT_FORMAT(channel_int8, ChannelInt8)
