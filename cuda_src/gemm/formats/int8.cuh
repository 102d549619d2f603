// 8-bit integer weights, with a scale and a zero point for each GROUP_SIZE inputs: 32 or 64. records.cuh says what a
// format defines, and scaled.cuh has the codes' layout.
//
//   tail  fp16  [GROUPS][16]   scales
//         s8    [GROUPS][16]   zeros
#pragma once
#include "gemm/formats/scaled.cuh"

struct Record {
  static constexpr int K = 64;
  static constexpr int GROUPS = K / GROUP_SIZE;
  static constexpr int ZEROS = CODE_BYTES + 32 * GROUPS;
  static constexpr int BYTES = ZEROS + 16 * GROUPS;
};

constexpr bool GROUP_SCALES = true;
constexpr int SCALED_K = GROUP_SIZE;

DEVICE u32 placed(u32 code, int i) { return code << 8 * i; }

// Signed bytes i and i + 2 of a word, exactly, but 1,152 too large in fp16. They are set into a mantissa, as in
// int4.cuh. That of bf16 takes only seven bits, so the eighth selects what to subtract: 128, or 256.
DEVICE half2 decoded(u32 word, int i) {
  if (!BF16) return mask_or((word ^ 0x80808080) >> 8 * i, 0x00ff00ff, MAGIC);
  return fma2(mask_or(word >> 8 * i, 0x007f007f, MAGIC), ONE, mask_or(word >> 8 * i, 0x00800080, MAGIC | MINUS));
}

struct RecordReader : CodeReader {
  half2 zeros[2], half_scales[2];  // of the lane's two channels

  DEVICE void begin_group(const u8* record, int group) {
    const int pair = group * 8 + lane / 4;
    scales = unpack_fp16(reinterpret_cast<const u32*>(record + CODE_BYTES)[pair]);
    half_scales[0] = pack(scales.x, scales.x);
    half_scales[1] = pack(scales.y, scales.y);
    const u32 both = reinterpret_cast<const u16*>(record + Record::ZEROS)[pair] * 0x00010001u;
    zeros[0] = decoded(both, 0), zeros[1] = decoded(both, 1);
  }

  // code - zero, and with SCALED times the scale.
  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    if (tile % (GROUP_SIZE / 16) == 0) begin_group(record, tile / (GROUP_SIZE / 16));
    const u32 codes[2] = {word(record, 2 * tile), word(record, 2 * tile + 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = fma2(zeros[i % 2], ONE | MINUS, decoded(codes[i / 2], i % 2));
      if (SCALED) a[i] = fma2(a[i], half_scales[i % 2], MINUS);
    }
  }
};
