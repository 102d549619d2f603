// 4-bit weights, with a scale and a zero point for each GROUP_SIZE inputs: 32, 64 or 128. records.cuh says what a
// format defines.
//
//   codes   u32   [2][lane][4]   a word is a lane's A fragment of one 16 x 16 tile: a[i] is nibbles i and i + 4
//   scales  fp16  [GROUPS][16]
//   zeros   u4    [GROUPS][16]   low nibble first
#pragma once
#include "gemm/records.cuh"

struct Record {
  static constexpr int K = 128;
  static constexpr int GROUPS = K / GROUP_SIZE;
  static constexpr int SCALES = 1024;
  static constexpr int ZEROS = SCALES + 32 * GROUPS;
  static constexpr int BYTES = ceil_div(ZEROS + 8 * GROUPS, 16) * 16;
};

using Accumulator = float;
constexpr bool GROUP_SCALES = true, CHANNEL_SCALES = false, QUANTIZED_INPUT = false;
constexpr int SCALED_K = GROUP_SIZE;
// With two, Blackwell's assembler would spill.
constexpr int GEMV_BLOCKS = __CUDA_ARCH__ >= (GROUP_SIZE < 128 ? 1000 : 1200) ? 1 : 2;

// Dequantization as in Marlin (Frantar et al., 2024, arXiv:2408.11743), after Kim et al. (2022). It needs no
// conversion instruction: set into the mantissa of a power of two, a nibble reads as that power plus the nibble.
// Subtracting the power plus the zero point then gives code - zero exactly.
constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0;
// fp16 has room to take a high nibble where it lies, as 1024 + 16 * code, which saves a shift.
constexpr half2 FP16_SIXTEENTH = 0x2c002c00, FP16_MINUS_64 = 0xd400d400;

// One lane's cursor in a record. Ask for tiles in order, in an unrolled loop, so that the tests on `tile` vanish.
struct RecordReader {
  int lane = lane_id();
  uint4 words;       // four tiles of codes
  half2 offsets[2];  // what to add, for the lane's two channels
  float2 scales;
  half2 half_scales[2];

  DEVICE void begin_group(const u8* record, int group) {
    const int pair = group * 8 + lane / 4;
    scales = unpack_fp16(reinterpret_cast<const u32*>(record + Record::SCALES)[pair]);
    half_scales[0] = pack(scales.x, scales.x);
    half_scales[1] = pack(scales.y, scales.y);
    const u32 zeros = record[Record::ZEROS + pair] * 0x00010001u;
    offsets[0] = mask_or(zeros, LOW_NIBBLES, MAGIC | MINUS);
    offsets[1] = BF16 ? mask_or(zeros >> 4, LOW_NIBBLES, MAGIC | MINUS) : mask_or(zeros, HIGH_NIBBLES, FP16_MINUS_64);
  }

  // code - zero, and with SCALED times the scale.
  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    if (tile % (GROUP_SIZE / 16) == 0) begin_group(record, tile / (GROUP_SIZE / 16));
    if (tile % 4 == 0) words = reinterpret_cast<const uint4*>(record)[tile / 4 * 32 + lane];
    const u32 word = tile % 4 == 0 ? words.x : tile % 4 == 1 ? words.y : tile % 4 == 2 ? words.z : words.w;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (BF16 || i % 2 == 0)
        a[i] = fma2(mask_or(word >> 4 * i, LOW_NIBBLES, MAGIC), ONE, offsets[i % 2]);
      else
        a[i] = fma2(mask_or(word >> 4 * (i - 1), HIGH_NIBBLES, MAGIC), FP16_SIXTEENTH, offsets[1]);
      if (SCALED) a[i] = fma2(a[i], half_scales[i % 2], MINUS);
    }
  }
};
