// Turn a piece of an FP8, FP4 or INT8 matrix into records (scaled.cuh). Runs once, at load.
//
//   codes    u8  [outputs][inputs * CODE_BITS / 8]   low nibble first
//   tails    u8  [strips][records][TAIL_BYTES]
//   weights  records, from the piece's first strip on
//
// Work: a block writes one record, padding included.
#include FORMAT

constexpr int CODE_BITS = 8 * CODE_BYTES / (STRIP * Record::K), WORD_REGISTERS = 16 / CODE_BITS;
constexpr int TAIL_BYTES = Record::BYTES - CODE_BYTES;

KERNEL(256) repack_scaled(const u8* codes, const u8* tails, int inputs, int outputs, u8* weights) {
  const size_t index = size_t(blockIdx.x) * gridDim.y + blockIdx.y;
  u8* record = weights + index * Record::BYTES;
  const int first_register = (threadIdx.x / 128 * 4 + threadIdx.x % 4) * WORD_REGISTERS, lane = threadIdx.x / 4 % 32;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 2 * WORD_REGISTERS; ++i) {
    const int own = first_register + i / 2, channel = blockIdx.x * STRIP + lane / 4 * 2 + own % 2;
    const int k = blockIdx.y * Record::K + own / 2 * 8 + lane % 4 * 2 + i % 2;
    if (channel >= outputs || k >= inputs) continue;
    const size_t bit = (size_t(channel) * inputs + k) * CODE_BITS;
    word |= placed(codes[bit / 8] >> bit % 8 & ((1 << CODE_BITS) - 1), i / 2) << i % 2 * 16;
  }
  reinterpret_cast<u32*>(record)[threadIdx.x] = word;
  if (threadIdx.x < TAIL_BYTES) record[CODE_BYTES + threadIdx.x] = tails[index * TAIL_BYTES + threadIdx.x];
}
