// W8A8, whose sums are exact integers.
//
//   strip   float scales[2][LANES], then u8 codes[inputs / 4][2][LANES][4], each 128 more than the weight
//   Repack  values s8 [count][inputs] and scales float [count]
#pragma once

#include "../tiles.h"

// The token has one scale, as in compressed-tensors. A sum is of the codes since the first block,
// not scaled, so that it stays exact.
inline void quantize_per_token(Input input, int inputs, Block* blocks) {
  float peak = 1e-30f, sum = 0;
  for (int first = 0; first < inputs; first += BLOCK) {
    float x[BLOCK] = {};
    input.copy(first, min(BLOCK, inputs - first), x);
    peak = peak_of(x, peak);
  }
  for (int first = 0; first < inputs; first += BLOCK) {
    Block& block = blocks[first / BLOCK];
    float x[BLOCK] = {};
    input.copy(first, min(BLOCK, inputs - first), x);
    block.scale = peak / 127.5f;
    for (float& each : x) each = min(each / block.scale, 127.f);
    block.sum = sum += round_block(x, block);
  }
}

struct W8A8 {
  static constexpr int MAX_TOKENS = REGISTERS / 4;

  static int64_t offset_of(int64_t input, int64_t column) {
    return 4 * (STRIP + input / 4 * STRIP + column) + input % 4;
  }

  static void repack(const Repack& piece, int64_t from, int64_t to) {
    for (int64_t own = from; own < to; own++) {
      auto [strip, column] = piece.target_of(own);
      store(strip + 4 * column, load<float>(piece.scales + own * piece.scales_stride));
      const uint8_t* row = piece.values + own * piece.stride;
      for (int64_t input = 0; input < piece.matrix.inputs; input++)
        strip[offset_of(input, column)] = row[input] ^ 0x80;
    }
  }

  static int64_t input_bytes(const Matrix& matrix) { return ceil_div(matrix.inputs, BLOCK) * sizeof(Block); }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    quantize_per_token(input, matrix.inputs, (Block*)out);
  }

  template <int TOKENS>
  static void tile(const Matrix& matrix, Tile tile) {
    constexpr bool WHOLE_BYTES = sizeof(Dot{}[0]) == 4;  // or else a nibble at a time, which 16 bits can sum
    const int64_t blocks = ceil_div(matrix.inputs, BLOCK);
    Words totals[TOKENS][2] = {};  // they may wrap on the way
    for (int64_t block = 0; block < blocks; block++)
      for (int shift = 0; shift < (WHOLE_BYTES ? 1 : 8); shift += 4) {
        const uint8_t* weights = tile.strip + STRIP * (4 + block * BLOCK);
        const uint32_t mask = WHOLE_BYTES ? ~0u : NIBBLES;
        Dot dots[TOKENS][2] = {};
        UNROLL for (int quad = 0; quad < BLOCK / 4; quad++, weights += 4 * STRIP) {
          Words first = load<Words>(weights), second = load<Words>(weights + 4 * LANES);
          if (!shift) tile.prefetch.advance<4 * STRIP>();
          dot_quad(dots, first >> shift & mask, second >> shift & mask, tile, block, quad);
        }
        EACH_SUM(token, side) totals[token][side] += (Words)total(dots[token][side]) << shift;
      }
    EACH_SUM(token, side) {
      const Block& last = tile.block(token, blocks - 1);
      Floats sums = to_floats((Ints)(totals[token][side] - 128 * uint32_t(int32_t(last.sum))));
      put(tile.sums[token] + side * LANES,
          sums * floats((const float*)tile.strip + side * LANES) * last.scale);
    }
  }

  static void dequantize(const Matrix& matrix, const uint8_t* strip, int64_t column, float* out) {
    for (int64_t input = 0; input < matrix.inputs; input++)
      out[input] = (strip[offset_of(input, column)] - 128) * load<float>(strip + 4 * column);
  }
};

EXPORT_FORMAT(w8a8, W8A8)
