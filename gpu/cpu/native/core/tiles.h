// One strip times a few tokens, for each format of weights.
//
// A format first `prepare`s a token's input, once for all the strips. Its `tile` then leaves TOKENS rows of
// STRIP sums. Every token's sums are made by the same operations in the same order, whatever TOKENS is, so a
// row's bits never depend on the rows beside it.
#pragma once

#include <utility>

#include "inputs.h"
#include "strips.h"

// Asks for the weights that come later, a little at each step through the present ones.
struct Prefetch {
  uintptr_t address;  // it may run past the end of the matrix, which does no harm
  uint64_t pace;      // bytes asked for, for each 64 read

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

// sum of scale * (code - zero) * x = scale * (sum of code * x) - scale * zero * (sum of x), with x in 8 bits.
// A prepared input is its blocks, and then its outliers.
struct Int4 {
  static constexpr int MAX_TOKENS = REGISTERS / 4;

  struct PlacedOutlier {
    Int4Place place;
    float value;
  };

  static int64_t input_bytes(const Matrix& matrix) {
    return matrix.inputs / BLOCK * sizeof(Block) + OUTLIERS * sizeof(PlacedOutlier);
  }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    Outlier outliers[OUTLIERS];
    round_by_block(input, matrix.inputs, matrix.group, (Block*)out, outliers);
    auto* placed = (PlacedOutlier*)((Block*)out + matrix.inputs / BLOCK);
    for (auto [input, value] : outliers) *placed++ = {Int4Place::of(input, matrix.group), value};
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
          const auto [place, value] = ((const PlacedOutlier*)&tile.block(token, blocks))[each];
          Words codes = load<Words>(tile.strip + place.words + side * 4 * LANES) >> place.shift & 15;
          Floats scales = floats((const Half*)(tile.strip + place.header) + side * LANES);
          sums = fma(to_floats((Ints)codes), scales * value, sums);
        }
        put(tile.sums[token] + side * LANES, sums);
      }
    }
  }
};

// W8A8, whose sums are exact integers.
struct Int8 {
  static constexpr int MAX_TOKENS = REGISTERS / 4;
  static int64_t input_bytes(const Matrix& matrix) { return ceil_div(matrix.inputs, BLOCK) * sizeof(Block); }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    round_by_token(input, matrix.inputs, (Block*)out);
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
};

// The input stays in float32.
template <class T>
struct Dense {
  static constexpr int MAX_TOKENS = REGISTERS == 32 ? 8 : 6;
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
};

constexpr int MAX_TILE_TOKENS = 8;

struct Kernel {
  int max_tokens;
  int64_t (*input_bytes)(const Matrix&);
  void (*prepare)(const Matrix&, Input, uint8_t*);
  void (*tiles[MAX_TILE_TOKENS])(const Matrix&, Tile);  // for one token, for two, and so on
};

template <class Of, int... INDEX>
constexpr Kernel kernel(std::integer_sequence<int, INDEX...>) {
  return {Of::MAX_TOKENS, Of::input_bytes, Of::prepare, {Of::template tile<INDEX + 1>...}};
}

template <class... Of>
constexpr Kernel KERNELS_OF[] = {kernel<Of>(std::make_integer_sequence<int, Of::MAX_TOKENS>())...};
constexpr auto& KERNELS = KERNELS_OF<Int4, Int8, Dense<Half>, Dense<Bfloat>, Dense<float>>;  // by Format
