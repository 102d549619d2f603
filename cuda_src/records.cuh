// The one layout of a weight matrix, whatever the batch size. Mirrored in gpu/cuda/records.py.
//
// We compute y^T = W * x^T, so that weights are the 16-row operand of the mma and tokens the 8-column one.
// A strip is 16 output channels, and a record is a strip's weights for K inputs with all that decodes them.
// The matrix is [strips][records], padded with zeros, so a run of strips is one contiguous run of bytes.
//
// Fragment rows g and g + 8 are channels 2g and 2g + 1. A lane then ends up with neighbouring outputs, which
// it can store together, or combine as the gate and the up of a SwiGLU.
#pragma once
#include "threads.cuh"

constexpr int STRIP = 16;

//   codes   u32   [2][lane][4]   a word is a lane's A fragment of one 16 x 16 tile: a[i] is nibbles i and i + 4
//   scales  fp16  [GROUPS][16]
//   zeros   u4    [GROUPS][16]   low nibble first
template <int GROUP_SIZE>
struct RecordLayout {
  static constexpr int K = 128;
  static constexpr int GROUPS = K / GROUP_SIZE;
  static constexpr int SCALES = 1024;
  static constexpr int ZEROS = SCALES + 32 * GROUPS;
  static constexpr int BYTES = ceil_div(ZEROS + 8 * GROUPS, 16) * 16;
};

// 16-bit weights:  half2 [4][lane][4], a lane's A fragments of four tiles
template <>
struct RecordLayout<0> {
  static constexpr int K = 64;
  static constexpr int BYTES = 2048;
};
using DenseLayout = RecordLayout<0>;

// W8A8, as GROUP -1. Two neighbouring codes lie where one 16-bit value would, in the weights and in x alike, and
// count as one input. So all that moves them is the code for 16 bits, and only the mma and the sums differ.
template <>
struct RecordLayout<-1> : DenseLayout {};

// Where inputs k and k + 1 of a channel lie in a 16-bit matrix, in half2. `k` is even.
DEVICE size_t dense_index(int channel, int k, int inputs) {
  const size_t tile = size_t(channel / STRIP) * ceil_div(inputs, DenseLayout::K) * 4 + k / 16;
  const int lane = channel % STRIP / 2 * 4 + k % 8 / 2;
  return (tile * 32 + lane) * 4 + k % 16 / 8 * 2 + channel % 2;
}
