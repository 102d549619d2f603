// Turn a piece of a 16-bit matrix into records (records.cuh). Runs once, at load.
//
// Work: a block writes one record, padding included.
#include "gemm/records.cuh"

// The piece is `outputs` rows of half [outputs][inputs], and `weights` points at their first strip.
KERNEL(256) repack_dense(const half* values, int inputs, int outputs, u8* weights) {
  const int k = blockIdx.y * DenseRecord::K + lane_id() * 2;
  for (int row = warp_id(); row < STRIP; row += 8) {
    const int channel = blockIdx.x * STRIP + row;
    const bool inside = channel < outputs && k < inputs;
    reinterpret_cast<half2*>(weights)[dense_index(channel, k, inputs)] =
        inside ? *reinterpret_cast<const half2*>(values + size_t(channel) * inputs + k) : 0;
  }
}
