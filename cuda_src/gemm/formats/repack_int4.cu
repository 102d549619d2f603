// Turn a piece of an AWQ matrix into records (int4.cuh). Runs once, at load.
//
// Work: a block writes one record, padding included.
#include "gemm/formats/int4.cuh"

// AWQ packs eight outputs to a word, in the order 0, 2, 4, 6, 1, 3, 5, 7.
DEVICE u32 awq_nibble(const u32* row, int output) {
  return row[output / 8] >> (output % 8 / 2 * 4 + output % 2 * 16) & 15;
}

// The piece is `inputs` rows of the checkpoint, from the start of a record on.
//
//   codes   u32   [inputs][outputs / 8]
//   zeros   u32   [inputs / GROUP_SIZE][outputs / 8]
//   scales  fp16  [inputs / GROUP_SIZE][outputs]
//
// With `gated`, the first half of the outputs are gates and the rest ups, and they are interleaved here.
KERNEL(256) repack_int4(const u32* codes, const u32* zeros, const fp16* scales, int inputs, int outputs, int gated,
                        u8* weights, int first_record, int records) {
  u8* record = weights + (size_t(blockIdx.x) * records + first_record + blockIdx.y) * Record::BYTES;
  const int first_input = blockIdx.y * Record::K;
  const auto source = [&](int channel) { return gated ? channel / 2 + channel % 2 * (outputs / 2) : channel; };

  const int tile = threadIdx.x / 128 * 4 + threadIdx.x % 4, lane = threadIdx.x / 4 % 32;
  const int channel = blockIdx.x * STRIP + lane / 4 * 2, k = first_input + tile * 16 + lane % 4 * 2;
  u32 word = 0;
  if (channel < outputs && k < inputs) {
#pragma unroll
    for (int nibble = 0; nibble < 8; ++nibble) {
      const u32* row = codes + (k + nibble % 4 / 2 * 8 + nibble / 4) * (outputs / 8);
      word |= awq_nibble(row, source(channel + nibble % 2)) << 4 * nibble;
    }
  }
  reinterpret_cast<u32*>(record)[threadIdx.x] = word;

  if (threadIdx.x < Record::BYTES - Record::ZEROS) {
    const int group = first_input / GROUP_SIZE + threadIdx.x / 8, pair = blockIdx.x * STRIP + threadIdx.x % 8 * 2;
    const bool in_record = threadIdx.x < 8 * Record::GROUPS;
    u32 scale_pair = 0, zero_pair = 0;
    if (in_record && pair < outputs && group < inputs / GROUP_SIZE) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scale_pair |= u32(scales[group * outputs + source(pair + i)].bits) << 16 * i;
        zero_pair |= awq_nibble(zeros + group * (outputs / 8), source(pair + i)) << 4 * i;
      }
    }
    if (in_record) reinterpret_cast<u32*>(record + Record::SCALES)[threadIdx.x] = scale_pair;
    record[Record::ZEROS + threadIdx.x] = zero_pair;
  }
}
