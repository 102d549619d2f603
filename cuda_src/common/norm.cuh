// RMSNorm (Zhang and Sennrich, 2019) in two passes, eight values at a time, for add_norm and the kernels that fuse it.
#pragma once
#include "common/threads.cuh"

// By value: through a reference, the compiler reads the eight one at a time.
DEVICE float add_squares(float squares, Floats8 x) {
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(x.at[i], x.at[i], squares);
  return squares;
}

DEVICE float inverse_rms(float squares, int width, float epsilon) { return rsqrtf(squares / width + epsilon); }

// The one rounding to 16 bits comes last, so a residual far past fp16's range is safe.
DEVICE uint4 normalised(Floats8 x, float inverse_rms, Floats8 gain) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = x.at[i] * inverse_rms * gain.at[i];
  return pack(x);
}
