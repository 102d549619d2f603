// FP8 E4M3 weights. records.cuh says what a format defines, and scaled.cuh has the codes' layout.
//
//   tail  half  [2][2][2]   for each 32 inputs and each eight channels, the scale of the even ones and of the odd ones
//
// So a block may begin at any multiple of 32 inputs and of eight outputs, as it does in a rank's shard.
#pragma once
#include "gemm/formats/scaled.cuh"

struct Record {
  static constexpr int K = 64;
  static constexpr int BYTES = CODE_BYTES + 16;
};

constexpr bool GROUP_SCALES = false;
constexpr int SCALED_K = Record::K;

DEVICE u32 placed(u32 code, int i) { return code << 8 * i; }

// With its exponent and mantissa moved to the same fields of a 16-bit float, a code reads as its value times 2^-8 in
// fp16, or 2^-120 in bf16, subnormals included. The scale makes up for that.
constexpr int WIDER_EXPONENT = BF16 ? 4 : 1;  // by so many bits
constexpr u32 MAGNITUDES = 0x7f007f00 >> WIDER_EXPONENT;

struct RecordReader : CodeReader {
  half2 pair;  // the scales of the lane's two channels

  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    if (tile % 2 == 0) pair = reinterpret_cast<const half2*>(record + CODE_BYTES)[tile + lane / 16];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const u32 codes = word(record, 2 * tile + i / 2);
      a[i] = fma2(mask_or(codes << (8 - WIDER_EXPONENT), MAGNITUDES, codes << 8 & MINUS), twice(pair, 0), MINUS);
      a[i + 1] = fma2(mask_or(codes >> WIDER_EXPONENT, MAGNITUDES, codes & MINUS), twice(pair, 1), MINUS);
    }
  }
};
