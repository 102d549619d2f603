// A token's input to a matmul, and what the formats that quantize it to 8 bits share.
#pragma once

#include "simd.h"

constexpr int BLOCK = 32;  // the inputs that share a scale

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
  float sum;  // for the zero point, up to this block's end. Each format says from where.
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
