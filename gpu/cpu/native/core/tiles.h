// One strip times a few tokens, for each format of weights.
//
// A format first `prepare`s a token's input, once for all the strips. Its `tile` then leaves TOKENS rows of
// STRIP sums. Every token's sums are made by the same operations in the same order, whatever TOKENS is, so a
// row's bits never depend on the rows beside it.
#pragma once

#include <utility>

#include "strips.h"

// A token's input, with RMSNorm still to be applied if there is a gain.
struct Input {
  const float* values;
  const float* gain;
  float inverse_rms;

  INLINE void copy(int64_t first, int64_t count, float* __restrict out) const {
    if (!gain) memcpy(out, values + first, count * sizeof(float));
    else
      for (int64_t at = 0; at < count; at++) out[at] = values[first + at] * inverse_rms * gain[first + at];
  }
};

struct Block {
  int8_t codes[BLOCK];
  float scale;
  float sum;  // for the zero point: from the start of the weights' group to the end of this block
};

// Magnitudes compare as integers, which puts NaN above all. So what is not finite reaches the scale.
INLINE float peak_of(const float (&x)[BLOCK], float so_far) {
  int32_t peak = load<int32_t>(&so_far);
  for (int at = 0; at < BLOCK; at++) peak = max(peak, load<int32_t>(x + at) & 0x7FFFFFFF);
  return load<float>(&peak);
}

// Each is within a byte's range. Returns the sum of the codes.
INLINE int round_block(float (&x)[BLOCK], Block& block) {
  int sum = 0;
  for (int at = 0; at < BLOCK; at++) x[at] += ROUNDER;
  for (int at = 0; at < BLOCK; at++) sum += block.codes[at] = int8_t(load<int32_t>(x + at));
  return sum;
}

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
//
// A token's few largest inputs would make their blocks coarse, so they stay in float32, as the outliers of
// LLM.int8() do (Dettmers et al., 2022). They follow the token's blocks.
struct Int4 {
  static constexpr int MOST_TOKENS = REGISTERS / 4, OUTLIERS = 4;

  struct Outlier {
    int32_t input;
    int32_t header, words, shift;  // where its weights lie in any strip
    float value;
  };

  static int64_t input_bytes(const Matrix& matrix) {
    return matrix.inputs / BLOCK * sizeof(Block) + OUTLIERS * sizeof(Outlier);
  }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    const int count = matrix.inputs / BLOCK, group = matrix.group;
    Block* blocks = (Block*)out;
    Outlier* outliers = (Outlier*)(blocks + count);
    float x[BLOCK];
    int found = 0;
    auto read = [&](int block) {  // into x, without the outliers so far; returns their sum
      input.copy(block * BLOCK, BLOCK, x);
      float taken = 0;
      for (int each = 0; each < found; each++)
        if (outliers[each].input / BLOCK == block)
          taken += outliers[each].value, x[outliers[each].input % BLOCK] = 0;
      return taken;
    };
    auto size = [](float value) { return load<int32_t>(&value) & 0x7FFFFFFF; };

    // Until the last loop, a block's scale is its peak.
    for (int block = 0; block < count; block++) read(block), blocks[block].scale = peak_of(x, 0);
    while (found < OUTLIERS) {
      int block = 0, at = 0, peak = 0;
      for (int other = 0; other < count; other++)
        if (size(blocks[other].scale) > peak) block = other, peak = size(blocks[other].scale);
      read(block);
      while (at < BLOCK - 1 && size(x[at]) != peak) at++;
      const int own = block * BLOCK + at, header = own / group * (GROUP_HEADER + group * LANES);
      outliers[found++] = {own, header, header + GROUP_HEADER + own % group / 8 * 8 * LANES,
                           at % 4 * 8 + at % 8 / 4 * 4, x[at]};
      x[at] = 0;
      blocks[block].scale = peak_of(x, 0);
    }
    float sum = 0;
    for (int index = 0; index < count; index++) {
      Block& block = blocks[index];
      const float taken = read(index), peak = max(1e-30f, block.scale), inverse = 127 / peak;
      for (float& each : x) each *= inverse;
      block.scale = peak * (1.f / 127);
      block.sum = sum = (index * BLOCK & (group - 1) ? sum : 0) + taken + block.scale * round_block(x, block);
    }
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
    for (int token = 0; token < tokens; token++) UNROLL for (int side = 0; side < 2; side++) {
        Floats sums = floats(tile.sums[token] + side * LANES);
        UNROLL for (int each = 0; each < OUTLIERS; each++) {
          const Outlier& outlier = ((const Outlier*)&tile.block(token, blocks))[each];
          Words codes = load<Words>(tile.strip + outlier.words + side * 4 * LANES) >> outlier.shift & 15;
          Floats scales = floats((const Half*)(tile.strip + outlier.header) + side * LANES);
          sums = fma(to_floats((Ints)codes), scales * outlier.value, sums);
        }
        put(tile.sums[token] + side * LANES, sums);
      }
  }
};

// W8A8: a token has one scale, as in compressed-tensors, and the sums are exact integers.
struct Int8 {
  static constexpr int MOST_TOKENS = REGISTERS / 4;
  static int64_t input_bytes(const Matrix& matrix) { return ceil_div(matrix.inputs, BLOCK) * sizeof(Block); }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    float peak = 1e-30f, sum = 0;
    for (int64_t first = 0; first < matrix.inputs; first += BLOCK) {
      float x[BLOCK] = {};
      input.copy(first, min<int64_t>(BLOCK, matrix.inputs - first), x);
      peak = peak_of(x, peak);
    }
    for (int64_t first = 0; first < matrix.inputs; first += BLOCK) {
      Block& block = ((Block*)out)[first / BLOCK];
      float x[BLOCK] = {};
      input.copy(first, min<int64_t>(BLOCK, matrix.inputs - first), x);
      block.scale = peak / 127.5f;
      for (float& each : x) each = min(each / block.scale, 127.f);
      block.sum = sum += round_block(x, block);  // not scaled, so that it stays exact
    }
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
  static constexpr int MOST_TOKENS = REGISTERS == 32 ? 8 : 6;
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

constexpr int MOST_TILE_TOKENS = 8;

struct Kernel {
  int most_tokens;
  int64_t (*input_bytes)(const Matrix&);
  void (*prepare)(const Matrix&, Input, uint8_t*);
  void (*tiles[MOST_TILE_TOKENS])(const Matrix&, Tile);  // for one token, for two, and so on
};

template <class Of, int... INDEX>
constexpr Kernel kernel(std::integer_sequence<int, INDEX...>) {
  return {Of::MOST_TOKENS, Of::input_bytes, Of::prepare, {Of::template tile<INDEX + 1>...}};
}

template <class... Of>
constexpr Kernel KERNELS_OF[] = {kernel<Of>(std::make_integer_sequence<int, Of::MOST_TOKENS>())...};
constexpr auto& KERNELS = KERNELS_OF<Int4, Int8, Dense<Half>, Dense<Bfloat>, Dense<float>>;  // by Format
