// FP4 E2M1 weights, with a scale for each GROUP_SIZE inputs: 16 in NVFP4 and 32 in MXFP4. records.cuh says what a
// format defines, and scaled.cuh has the codes' layout.
//
//   tail  u8  [GROUPS / 4][16][4]   four groups' scales for each channel, in E5M3 (gpu/formats/fp4.py)
//
// A code times its scale has six significant bits at most, so it is exact in either 16-bit type.
#pragma once
#include "gemm/formats/scaled.cuh"

struct Record {
  static constexpr int K = 128;
  static constexpr int GROUPS = K / GROUP_SIZE;
  static constexpr int BYTES = CODE_BYTES + 16 * GROUPS;
};

constexpr bool GROUP_SCALES = false;
constexpr int SCALED_K = Record::K;

// With its sign and magnitude at these bits, a code reads as its value times 2^-14 in fp16, or 2^-126 in bf16.
constexpr u32 FIELDS = BF16 ? 0x81c081c0 : 0x8e008e00;

// As many codes as can be are placed so that one shift brings both of their parts there. The others fill the gaps.
//
//   bit    15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//   fp16    A  c  c  c  a  a  a  C  B  d  d  d  b  b  b  D     a capital is the sign of a, b, c or d
//   bf16    A  D  d  B  d  d  C  a  a  a  b  b  b  c  c  c
DEVICE u32 placed(u32 code, int i) {
  const u32 sign = code >> 3, magnitude = code & 7;
  if (!BF16) return (i < 2 ? sign << 15 | magnitude << 9 : sign << 8 | magnitude << 12) >> i % 2 * 8;
  return i < 3 ? (sign << 15 | magnitude << 6) >> 3 * i : sign << 14 | magnitude / 4 << 13 | magnitude % 4 << 10;
}

DEVICE half2 decoded(u32 word, int i) {
  if (!BF16) return (i < 2 ? word : select_bits(0x80808080, word << 7, word >> 3)) << i % 2 * 8 & FIELDS;
  return (i < 3 ? word << 3 * i : select_bits(MINUS, word << 1, select_bits(0x01000100, word >> 5, word >> 4))) & FIELDS;
}

struct RecordReader : CodeReader {
  uint2 quads;  // four groups' scales, for each of the lane's two channels

  // In bf16 it is 2^112 times as large, which makes up for the smaller code.
  DEVICE static half2 scale(u32 quad, int group) {
    constexpr int SHIFT = BF16 ? 4 : 7;
    const u32 moved = group % 2 ? quad >> (8 - SHIFT) : quad << SHIFT;
    return twice(mask_or(moved, 0x00ff00ff << SHIFT, BF16 ? 0x70007000 : 0), group / 2);
  }

  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    constexpr int GROUP_TILES = GROUP_SIZE / 16;
    if (tile % 4 == 0) {  // only `tile % 4` is sure to be a constant
      const u32 first = tile / GROUP_TILES;
      quads = reinterpret_cast<const uint2*>(record + CODE_BYTES)[first / 4 * 8 + lane / 4];
      if (first % 4) quads = {quads.x >> 16, quads.y >> 16};  // a shift by a variable would spill on sm_100
    }
    const u32 codes = word(record, tile);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = fma2(decoded(codes, i), scale(i % 2 ? quads.y : quads.x, tile % 4 / GROUP_TILES), MINUS);
  }
};
