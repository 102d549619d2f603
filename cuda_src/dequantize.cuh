// From a record in shared memory to A fragments in registers. GROUP is 32, 64 or 128; 0 for 16 bits; -1 for 8.
#pragma once
#include "records.cuh"

using Record = RecordLayout<GROUP>;

#if GROUP > 0

// A nibble becomes a float without a conversion: set into the mantissa of a power of two, it reads as that
// power plus the nibble. Subtracting the power plus the zero point then gives code - zero exactly.
constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0, MINUS = 0x80008000;
constexpr half2 ONE = BF16 ? 0x3f803f80 : 0x3c003c00;
constexpr half2 MAGIC = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1024: the mantissa's last bit is worth 1
// fp16 has room to take a high nibble where it lies, as 1024 + 16 * code, which saves a shift.
constexpr half2 FP16_SIXTEENTH = 0x2c002c00, FP16_MINUS_64 = 0xd400d400;

// One lane's place in a record. Ask for tiles in order, in an unrolled loop, so that the tests on `tile` vanish.
struct RecordReader {
  uint4 words;       // four tiles of codes
  half2 offsets[2];  // what to add, for the lane's two channels
  float2 scales;
  half2 half_scales[2];

  DEVICE void begin_group(const u8* record, int group) {
    const int pair = group * 8 + lane_id() / 4;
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
    if (tile % (GROUP / 16) == 0) begin_group(record, tile / (GROUP / 16));
    if (tile % 4 == 0) words = reinterpret_cast<const uint4*>(record)[tile / 4 * 32 + lane_id()];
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

#else

struct RecordReader {
  float2 scales;  // never applied

  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    const uint4 words = reinterpret_cast<const uint4*>(record)[tile * 32 + lane_id()];
    a[0] = words.x, a[1] = words.y, a[2] = words.z, a[3] = words.w;
  }
};

#endif
