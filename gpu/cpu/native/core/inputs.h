// A token's input to a matmul, and its rounding to 8 bits.
#pragma once

#include "simd.h"

constexpr int BLOCK = 32;  // the inputs that share a scale
constexpr int OUTLIERS = 4;

// With RMSNorm still to be applied, if there is a gain.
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
  float sum;  // for the zero point, up to this block's end. Each way of rounding says from where.
};

struct Outlier {
  int32_t input;
  float value;
};

// Magnitudes compare as integers, which puts NaN above all. So what is not finite is never rounded away.
INLINE int32_t magnitude(float x) { return load<int32_t>(&x) & 0x7FFFFFFF; }

INLINE float peak_of(const float (&x)[BLOCK], float so_far) {
  int32_t peak = magnitude(so_far);
  for (float each : x) peak = max(peak, magnitude(each));
  return load<float>(&peak);
}

// Each is within a byte's range. Returns the sum of the codes.
INLINE int round_block(float (&x)[BLOCK], Block& block) {
  int sum = 0;
  for (int at = 0; at < BLOCK; at++) x[at] += ROUNDER;
  for (int at = 0; at < BLOCK; at++) sum += block.codes[at] = int8_t(load<int32_t>(x + at));
  return sum;
}

// For W8A8: the token has one scale, as in compressed-tensors. A sum is of the codes since the first block,
// not scaled, so that it stays exact.
inline void round_by_token(Input input, int inputs, Block* blocks) {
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

// A block's inputs, with zeros in place of these outliers. Returns the sum of those that it had.
INLINE float read_block(Input input, int block, const Outlier* outliers, int count, float (&x)[BLOCK]) {
  input.copy(block * BLOCK, BLOCK, x);
  float taken = 0;
  for (int each = 0; each < count; each++) {
    if (outliers[each].input / BLOCK != block) continue;
    taken += outliers[each].value;
    x[outliers[each].input % BLOCK] = 0;
  }
  return taken;
}

// Finds the largest inputs, and leaves in each block's `scale` the peak of its others.
inline void take_outliers(Input input, int count, Block* blocks, Outlier* outliers) {
  float x[BLOCK];
  for (int block = 0; block < count; block++) {
    input.copy(block * BLOCK, BLOCK, x);
    blocks[block].scale = peak_of(x, 0);
  }
  for (int found = 0; found < OUTLIERS; found++) {
    int block = 0, at = 0, peak = 0;
    for (int other = 0; other < count; other++)
      if (magnitude(blocks[other].scale) > peak) block = other, peak = magnitude(blocks[other].scale);
    read_block(input, block, outliers, found, x);
    while (at < BLOCK - 1 && magnitude(x[at]) != peak) at++;
    outliers[found] = {block * BLOCK + at, x[at]};
    x[at] = 0;
    blocks[block].scale = peak_of(x, 0);
  }
}

// For 4-bit weights: each block has a scale. The token's largest inputs would make theirs coarse, so they
// stay in float32, like the outliers of LLM.int8() (Dettmers et al., 2022). A sum is of the values, outliers
// too, since the start of the weights' group.
inline void round_by_block(Input input, int inputs, int group, Block* blocks, Outlier* outliers) {
  take_outliers(input, inputs / BLOCK, blocks, outliers);
  float x[BLOCK], sum = 0;
  for (int first = 0; first < inputs; first += BLOCK) {
    Block& block = blocks[first / BLOCK];
    if ((first & (group - 1)) == 0) sum = 0;
    sum += read_block(input, first / BLOCK, outliers, OUTLIERS, x);
    const float peak = max(1e-30f, block.scale), inverse = 127 / peak;
    for (float& each : x) each *= inverse;
    block.scale = peak * (1.f / 127);
    block.sum = sum += block.scale * round_block(x, block);
  }
}
