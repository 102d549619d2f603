// Unquantized weights, in the activations' 16-bit type. records.cuh says what a format defines.
#pragma once
#include "gemm/records.cuh"

using Record = DenseRecord;
using RecordReader = DenseReader;
using Accumulator = float;
constexpr bool GROUP_SCALES = false, CHANNEL_SCALES = false, QUANTIZED_INPUT = false;
constexpr int SCALED_K = Record::K, GEMV_BLOCKS = 2;
