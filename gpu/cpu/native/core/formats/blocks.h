// A token's input in 8 bits with a scale for each block, for the formats whose weights are integers.
#pragma once

#include "../inputs.h"

constexpr int OUTLIERS = 4;

struct Outlier {
  int32_t input;
  float value;
};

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

// Each block has a scale. The token's largest inputs would make theirs coarse, so they stay in float32, like
// the outliers of LLM.int8() (Dettmers et al., 2022). A sum is of the values, outliers too, since the start
// of the weights' group.
inline void quantize_per_block(Input input, int inputs, int group, Block* blocks, Outlier* outliers) {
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
