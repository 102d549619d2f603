// W8A8: 8-bit weights times the 8-bit activations of quantize_w8a8.cu. records.cuh says what a format defines.
//
// Two neighbouring codes lie where one 16-bit value would, in the weights and in x alike, and count as one input.
// So the code that moves 16-bit values moves them too, and only the mma and its accumulators differ.
#pragma once
#include "gemm/records.cuh"

using Record = DenseRecord;
using RecordReader = DenseReader;
using Accumulator = int;  // exact, so no way of splitting K changes a sum
constexpr bool GROUP_SCALES = false, CHANNEL_SCALES = true, QUANTIZED_INPUT = true;
constexpr int SCALED_K = Record::K, GEMV_BLOCKS = 2;
