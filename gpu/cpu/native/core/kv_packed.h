// The 8-bit and 4-bit KV formats. Bytes: cuda_src/attention/kv_packed.cuh. Reference: gpu/cpu/packed_kv.py.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int PAGE_TOKENS = 64, MAX_HEAD_SIZE = 576;
enum Role { KEY, VALUE, QUERY, OUTPUT };

// For heads of 80 and 96: the transform within each block of 16, and a Householder reflection across the blocks.
inline void block_hadamard(float* x, int size) {
  float sums[16] = {};
  for (float* block = x; block < x + size; block += 16) {
    UNROLL for (int bit = 1; bit < 16; bit *= 2) UNROLL for (int at = 0; at < 16; at++) {
      if (at & bit) continue;
      const float a = block[at], b = block[at | bit];
      block[at] = a + b, block[at | bit] = a - b;
    }
    for (int at = 0; at < 16; at++) sums[at] += block[at];
  }
  const float blocks = size / 16, root = sqrtf(blocks);
  for (int at = 0; at < size; at++) x[at] = root * (x[at] - 2 / blocks * sums[at % 16]);
}

// The fast Walsh-Hadamard transform, not normalised. Every stage has the same shape, and so is in vectors.
inline void hadamard(float* x, int size) {
  if (size & (size - 1)) return block_hadamard(x, size);
  float next[MAX_HEAD_SIZE];
  for (int stage = 1; stage < size; stage *= 2) {
    for (int at = 0; at < size / 2; at += LANES) {
      Floats a = floats(x + 2 * at), b = floats(x + 2 * at + LANES);
      put(next + at, pairwise(a, b, plus));
      put(next + at + size / 2, pairwise(a, b, minus));
    }
    memcpy(x, next, size * sizeof(float));
  }
}

// One KV head's view of the format. A record is u16 codes[2][chunks][PAGE_TOKENS][8], each with 16 / bits
// fields for channels 8 apart, and then Half ranges[2][PAGE_TOKENS][step, least].
struct PackedHead {
  int bits, size;
  const float* scales;  // [4][size], by Role
  const Half* centres;  // [1 + pages][size]: position 0, then each page
  int roles = 2;        // a latent's record has only values

  int chunks() const { return (size * bits + 127) / 128; }
  int64_t codes_at(Role role, int chunk, int token) const {
    return 16 * ((role % roles * chunks() + chunk) * PAGE_TOKENS + token);
  }
  int64_t range_at(Role role, int token) const {
    return 16 * roles * chunks() * PAGE_TOKENS + 4 * (role % roles * PAGE_TOKENS + token);
  }
  const Half* centre(int64_t position) const {
    return centres + (position ? 1 + position / PAGE_TOKENS : 0) * size;
  }

  // x * 0 keeps an infinity from being clamped away: it spreads as NaN.
  void to_cache_basis(float* x, Role role) const {
    for (int at = 0; at < size; at++)
      x[at] = min(1e30f, max(-1e30f, x[at] * scales[role * size + at])) + x[at] * 0;
    hadamard(x, size);
  }

  void from_cache_basis(float* x) const {
    hadamard(x, size);
    for (int at = 0; at < size; at++) x[at] *= scales[OUTPUT * size + at];
  }

  void pack(float* x, Role role, int64_t position, uint8_t* record) const {
    to_cache_basis(x, role);
    for (int at = 0; at < size; at += LANES) {
      Floats own = role == KEY ? floats(x + at) - floats(centre(position) + at) : floats(x + at);
      put(x + at, min(splat(16384), max(splat(-16384), own)));
    }
    float codes[MAX_HEAD_SIZE];
    Half range[LANES];
    put(range, fit(x, codes));
    encode(x, floats(range), codes);
    const int token = position % PAGE_TOKENS, fields = 16 / bits;
    memcpy(record + range_at(role, token), range, 4);
    for (int chunk = 0; chunk < chunks(); chunk++) {
      uint16_t words[8] = {};
      for (int at = 0; at < min(8 * fields, size - 8 * fields * chunk); at++)
        words[at % 8] |= int(codes[8 * fields * chunk + at]) << at / 8 * bits;
      memcpy(record + codes_at(role, chunk, token), words, sizeof words);
    }
  }

  // Tokens [from, to) of the page that begins at position `first`.
  void unpack(const uint8_t* record, Role role, int64_t first, int from, int to, float* __restrict out,
              int stride) const {
    const int channels = 128 / bits, mask = (1 << bits) - 1;  // of a chunk
    float ranges[2 * PAGE_TOKENS];
    for (int at = 0; at < 2 * PAGE_TOKENS; at += LANES)
      put(ranges + at, floats((const Half*)(record + range_at(role, 0)) + at));
    for (int at = 0; at < size; at += LANES) {
      const uint16_t* words = (const uint16_t*)(record + codes_at(role, at / channels, 0)) + at % 8;
      const Words shifts = (Words)((lane_numbers() + at % channels) / 8 * bits);
      const Floats usual = role == KEY ? floats(centre(first + 1) + at) : Floats{};
      for (int token = from; token < to; token++) {
        Floats codes = to_floats((Ints)(widen_eight(words + 8 * token) >> shifts) & mask);
        Floats x = fma(codes, splat(ranges[2 * token]), splat(ranges[2 * token + 1]));
        put(out + token * stride + at, x + (role == KEY && first + token == 0 ? floats(centres + at) : usual));
      }
    }
  }

 private:
  template <class Term>
  float mean(Term term) const {
    Floats sums = {};
    for (int at = 0; at < size; at += LANES) sums += term(at);
    return sum_of(sums) / size;
  }

  // A range has the step in lane 0, and the least value in lane 1.
  void encode(const float* x, Floats range, float* codes) const {
    const float inverse = range[0] > 1e-20f ? 1 / range[0] : 0;
    for (int at = 0; at < size; at += LANES) {
      Floats code = min(max((floats(x + at) - range[1]) * inverse, Floats{}), splat((1 << bits) - 1));
      put(codes + at, code + ROUNDER - ROUNDER);
    }
  }

  // Sixteen levels clip the extremes a little, and are fitted by least squares.
  Floats fit(const float* x, float* codes) const {
    Floats highs = floats(x), lows = floats(x);
    for (int at = LANES; at < size; at += LANES)
      highs = max(highs, floats(x + at)), lows = min(lows, floats(x + at));
    const float low = -max_of(-lows), centre = mean([&](int at) { return floats(x + at); });
    const float margin = bits == 4 ? 0.3f : 0;
    float step = (max_of(highs) - low) / ((1 << bits) - 1 + 2 * margin), least = low + margin * step;
    for (int round = 0; bits == 4 && round < 2; round++) {
      encode(x, Floats{step, least}, codes);
      float middle = mean([&](int at) { return floats(codes + at); });
      float variance =
          mean([&](int at) { return (floats(codes + at) - middle) * (floats(codes + at) - middle); });
      step = variance > 0
                 ? mean([&](int at) { return floats(codes + at) * (floats(x + at) - centre); }) / variance
                 : 0;
      least = centre - step * middle;
    }
    return Floats{step, least};
  }
};
