// Unquantized weights, in the checkpoint's type. The input stays in float32.
//
//   strip   T [inputs][2][LANES]
//   Repack  values T [count][inputs]
#pragma once

#include "../tiles.h"

template <class T>
struct Dense {
  static constexpr int MAX_TOKENS = REGISTERS == 32 ? 8 : 6;

  static void repack(const Repack& piece, int64_t from, int64_t to) {
    for (int64_t start = 0; start < piece.matrix.inputs; start += 128)  // the lines written stay in L1
      for (int64_t own = from; own < to; own++) {
        auto [strip, column] = piece.target_of(own);
        const uint8_t* row = piece.values + own * piece.stride;
        for (int64_t input = start, stop = min(start + 128, piece.matrix.inputs); input < stop; input++)
          store((T*)strip + input * STRIP + column, load<T>(row + input * sizeof(T)));
      }
  }

  // With a line to spare, so that the rows of a tile do not all fall into one set of the cache.
  static int64_t input_bytes(const Matrix& matrix) { return matrix.inputs * sizeof(float) + 64; }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    input.copy(0, matrix.inputs, (float*)out);
  }

  template <int TOKENS>
  static void tile(const Matrix& matrix, Tile tile) {
    const T* weights = (const T*)tile.strip;
    Floats sums[TOKENS][2] = {};
    for (int64_t input = 0, inputs = matrix.inputs; input < inputs; input++, weights += STRIP) {
      Floats first = floats(weights), second = floats(weights + LANES);
      tile.prefetch.advance<STRIP * sizeof(T)>();
      EACH_SUM(token, side) {
        float x = ((const float*)(tile.inputs + token * tile.stride))[input];
        sums[token][side] = fma(side ? second : first, splat(x), sums[token][side]);
      }
    }
    put_sums(sums, tile);
  }

  static void dequantize(const Matrix& matrix, const uint8_t* strip, int64_t column, float* out) {
    for (int64_t input = 0; input < matrix.inputs; input++)
      out[input] = floats((const T*)strip + input * STRIP + column / LANES * LANES)[column % LANES];
  }
};

EXPORT_FORMAT(float16, Dense<Half>)
EXPORT_FORMAT(bfloat16, Dense<Bfloat>)
EXPORT_FORMAT(float32, Dense<float>)
