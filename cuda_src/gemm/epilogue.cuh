// A matmul's fused epilogues: bias, SwiGLU (Shazeer, 2020) and the residual add.
#pragma once
#include "common/threads.cuh"

// Mirrored in gpu/cuda/variants.py. Bare partial sums are STORE_FLOAT with no bias.
enum Epilogue {
  STORE_HALF,   // half [tokens][outputs]
  SWIGLU,       // half [tokens][outputs / 2]   silu(even channel) * odd channel
  STORE_FLOAT,  // f32  [tokens][outputs]
  ADD_FLOAT,    // f32  [tokens][outputs]       added to what is there: the residual
};

// Outputs are finished in pairs: an even channel and the next, for one token. `outputs` is even.
DEVICE size_t pair_index(u32 token, u32 channel, u32 outputs) { return size_t(token) * (outputs / 2) + channel / 2; }

template <Epilogue EPILOGUE>
struct Writer {
  void* out;

  DEVICE void operator()(size_t pair, float2 sum) const {
    if constexpr (EPILOGUE == STORE_HALF) {
      static_cast<half2*>(out)[pair] = pack(sum.x, sum.y);
    } else if constexpr (EPILOGUE == SWIGLU) {
      const float silu = __fdividef(sum.x, 1 + fast_exp2(-LOG2_E * sum.x));
      static_cast<u16*>(out)[pair] = u16(pack(silu * sum.y, 0));
    } else {
      float2& target = static_cast<float2*>(out)[pair];
      target = EPILOGUE == ADD_FLOAT ? target + sum : sum;
    }
  }
};

// Call finish(writer). The epilogue is an argument, so one build serves all four, and it is tested only here.
template <class Finish>
DEVICE void with_writer(int epilogue, void* out, Finish finish) {
  if (epilogue == STORE_HALF) finish(Writer<STORE_HALF>{out});
  else if (epilogue == SWIGLU) finish(Writer<SWIGLU>{out});
  else if (epilogue == STORE_FLOAT) finish(Writer<STORE_FLOAT>{out});
  else finish(Writer<ADD_FLOAT>{out});
}

DEVICE float2 bias_of(const float* bias, int channel) {
  return bias ? *reinterpret_cast<const float2*>(bias + channel) : float2{0, 0};
}
