// The one layout of a weight matrix, whatever the batch size. Mirrored in gpu/formats/.
//
// We compute y^T = W * x^T, so that weights are the 16-row operand of the mma and tokens the 8-column one.
// A strip is 16 output channels, and a record is a strip's weights for K inputs with all that decodes them.
// The matrix is [strips][records], padded with zeros, so a run of strips is one contiguous run of bytes.
//
// Fragment rows g and g + 8 are channels 2g and 2g + 1. A lane then ends up with neighbouring outputs, which
// it can store together, or combine as the gate and the up of a SwiGLU.
//
// A kernel is built for one weight format: the macro FORMAT names a header in formats/, which defines
//
//   Record            K, the inputs that a record covers, and BYTES
//   RecordReader      fragment<SCALED>(a, record, tile) gives the A fragment of its `lane`, and `scales` its group's
//   Accumulator       the type that the mma sums in
//   GROUP_SCALES      whether each SCALED_K inputs have a scale, which fragment<false> leaves to the caller
//   CHANNEL_SCALES    whether each output channel has a scale in fp32, outside the records
//   QUANTIZED_INPUT   whether x arrives quantized. Then each token has a scale too.
//   GEMV_BLOCKS       how many blocks of the GEMV must fit an SM's registers
#pragma once
#include "common/threads.cuh"

constexpr int STRIP = 16;

constexpr half2 ONE = BF16 ? 0x3f803f80 : 0x3c003c00, MINUS = 0x80008000;
constexpr half2 MAGIC = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1024: the mantissa's last bit is worth 1

// A record of plain 16-bit values:  half2 [4][lane][4], a lane's A fragments of four tiles
struct DenseRecord {
  static constexpr int K = 64;
  static constexpr int BYTES = 2048;
};

struct DenseReader {
  int lane = lane_id();
  float2 scales;  // never applied

  template <bool SCALED>
  DEVICE void fragment(half2 (&a)[4], const u8* record, u32 tile) {
    const uint4 words = reinterpret_cast<const uint4*>(record)[tile * 32 + lane];
    a[0] = words.x, a[1] = words.y, a[2] = words.z, a[3] = words.w;
  }
};

// Where inputs k and k + 1 of a channel lie in a 16-bit matrix, in half2. `k` is even.
DEVICE size_t dense_index(int channel, int k, int inputs) {
  const size_t tile = size_t(channel / STRIP) * ceil_div(inputs, DenseRecord::K) * 4 + k / 16;
  const int lane = channel % STRIP / 2 * 4 + k % 8 / 2;
  return (tile * 32 + lane) * 4 + k % 16 / 8 * 2 + channel % 2;
}
