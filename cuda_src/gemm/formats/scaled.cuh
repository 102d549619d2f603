// What the records of FP8, FP4 and INT8 weights share. gpu/formats/scaled.py says how their scales are split.
//
//   codes  u32  [2][lane][4]   a lane's eight words make its A fragments in order, each word two or four registers
//   tail                       the groups' scales, relative to the channel's
//
// Register i of a word has its first code at placed(code, i), which each format defines, and its second 16 bits up.
#pragma once
#include "gemm/records.cuh"

constexpr int CODE_BYTES = 1024;

using Accumulator = float;
constexpr bool CHANNEL_SCALES = true, QUANTIZED_INPUT = false;
constexpr int GEMV_BLOCKS = __CUDA_ARCH__ >= 1200 ? 1 : 2;  // with two, sm_120's assembler would spill

// One lane's cursor in a record's codes. Ask for words in order, in an unrolled loop.
struct CodeReader {
  int lane = lane_id();
  uint4 words;
  float2 scales;  // applied only with GROUP_SCALES

  DEVICE u32 word(const u8* record, u32 index) {
    if (index % 4 == 0) words = reinterpret_cast<const uint4*>(record)[index / 4 * 32 + lane];
    return index % 4 == 0 ? words.x : index % 4 == 1 ? words.y : index % 4 == 2 ? words.z : words.w;
  }
};
