// The interface of a weight format, and what the formats share. Each has a header in formats/, which defines:
//
//   repack        copies some outputs of a piece of the checkpoint into their strips
//   prepare       writes a token's input, of `input_bytes`, once for all the strips
//   tile<TOKENS>  multiplies one strip by up to MAX_TOKENS prepared inputs, and leaves STRIP sums for each
//   dequantize    writes the weights of one column of a strip, for an embedding's lookup
//
// Every token's sums are made by the same operations in the same order, whatever TOKENS is, so a row's bits
// never depend on the rows beside it.
#pragma once

#include <utility>

#include "inputs.h"
#include "strips.h"

// Prefetches the weights that come later, a little at each step through the present ones.
struct Prefetch {
  uintptr_t address;  // it may run past the end of the matrix, which does no harm
  uint64_t pace;      // bytes prefetched for each 64 read

  template <int BYTES>
  INLINE void advance() {
    for (int line = 0; line < BYTES; line += 64) {
      __builtin_prefetch((const void*)address, 0, 2);
      address += pace * min(BYTES, 64) / 64;
    }
  }
};

struct Tile {
  const uint8_t* strip;
  const uint8_t* inputs;  // the first token's, as prepared
  int64_t stride;         // to the next token's
  Prefetch prefetch;
  float (*sums)[STRIP];

  INLINE const Block& block(int token, int64_t index) const {
    return ((const Block*)(inputs + token * stride))[index];
  }
};

#define EACH_SUM(token, side) \
  UNROLL for (int token = 0; token < TOKENS; token++) UNROLL for (int side = 0; side < 2; side++)

// Inputs 4 * quad to 4 * quad + 3 of a block, times two vectors of weights, for each token.
template <int TOKENS>
INLINE void dot_quad(Dot (&dots)[TOKENS][2], Words first, Words second, const Tile& tile, int64_t block,
                     int quad) {
  EACH_SUM(token, side) {
    Words x = Words{} + load<uint32_t>(tile.block(token, block).codes + 4 * quad);
    dots[token][side] = dot(dots[token][side], side ? second : first, x);
  }
}

template <int TOKENS>
INLINE void put_sums(const Floats (&sums)[TOKENS][2], const Tile& tile) {
  EACH_SUM(token, side) put(tile.sums[token] + side * LANES, sums[token][side]);
}

constexpr uint32_t NIBBLES = 0x0F0F0F0F;

constexpr int MAX_TILE_TOKENS = 8;

struct Format {
  int max_tokens;
  void (*repack)(const Repack&, int64_t from, int64_t to);
  int64_t (*input_bytes)(const Matrix&);
  void (*prepare)(const Matrix&, Input, uint8_t*);
  void (*dequantize)(const Matrix&, const uint8_t* strip, int64_t column, float* out);
  void (*tiles[MAX_TILE_TOKENS])(const Matrix&, Tile);  // for one token, for two, and so on
};

template <class Of, int... INDEX>
constexpr Format format_of(std::integer_sequence<int, INDEX...>) {
  return {Of::MAX_TOKENS, Of::repack, Of::input_bytes, Of::prepare, Of::dequantize,
          {Of::template tile<INDEX + 1>...}};
}

// Python finds it by the `name` of its WeightFormat.
#define EXPORT_FORMAT(name, Of) \
  EXPORT const Format nybble_format_##name = format_of<Of>(std::make_integer_sequence<int, Of::MAX_TOKENS>());

inline void Repack::run(Threads& threads) const {
  // A task has whole strips, since two outputs may share a byte. 128 outputs of 4 bits fill a cache line.
  constexpr int OUTPUTS = 128;
  threads.each(ceil_div(first + count, OUTPUTS) - first / OUTPUTS, [&](int64_t task) {
    int64_t start = (first / OUTPUTS + task) * OUTPUTS - first;
    matrix.format->repack(*this, max<int64_t>(start, 0), min(start + OUTPUTS, count));
  });
}

inline void Lookup::run(Threads& threads) const {
  threads.each(count, [&](int64_t row) {
    const uint8_t* strip = matrix.strips + outputs[row] / STRIP * matrix.strip_bytes;
    matrix.format->dequantize(matrix, strip, outputs[row] % STRIP, out + row * matrix.inputs);
  });
}
