// A matmul's fused epilogues: bias, the gated linear units (Shazeer, 2020) and the residual add.
#pragma once
#include "common/threads.cuh"

// Mirrored in gpu/cuda/variants.py. Bare partial sums are STORE_FLOAT with no bias.
enum Epilogue {
  STORE_HALF,   // half [tokens][outputs]
  SWIGLU,       // half [tokens][outputs / 2]   silu(even channel) * odd channel
  STORE_FLOAT,  // f32  [tokens][outputs]
  ADD_FLOAT,    // f32  [tokens][outputs]       added to what is there: the residual
  GEGLU,        // these two are laid out as SWIGLU is: see `gated_unit`
  CLAMPED_SWIGLU,
};

// Each activation is gate * sigmoid((a + b gate^2) gate), so they differ only in constants, which the compiler
// takes out of an unrolled tile. Branches would be in every element. The clamps are comparisons, which keep a NaN.
DEVICE float gated_unit(int epilogue, float gate, float up) {
  constexpr float GELU = 1.59576912f;  // GELU's tanh form has 2 sqrt(2 / pi) (1 + 0.044715 gate^2)
  const bool gelu = epilogue == GEGLU, clamped = epilogue == CLAMPED_SWIGLU;
  const float a = gelu ? -LOG2_E * GELU : clamped ? -LOG2_E * 1.702f : -LOG2_E;
  const float b = gelu ? -LOG2_E * GELU * 0.044715f : 0;
  const float limit = clamped ? 7 : infinity(), offset = clamped ? 1 : -0.0f;
  gate = gate > limit ? limit : gate;
  up = offset + (fabsf(up) > limit ? copysignf(limit, up) : up);
  return __fdividef(gate, 1 + fast_exp2(fmaf(b * gate, gate, a) * gate)) * up;
}

// Outputs are finished in pairs: an even channel and the next, for one token. `outputs` is even.
DEVICE size_t pair_index(u32 token, u32 channel, u32 outputs) { return size_t(token) * (outputs / 2) + channel / 2; }

template <Epilogue EPILOGUE>
struct Writer {
  void* out;
  int activation = EPILOGUE;  // Writer<SWIGLU> serves every gated epilogue

  DEVICE void operator()(size_t pair, float2 sum) const {
    if constexpr (EPILOGUE == STORE_HALF) {
      static_cast<half2*>(out)[pair] = pack(sum.x, sum.y);
    } else if constexpr (EPILOGUE == SWIGLU) {
      static_cast<u16*>(out)[pair] = u16(pack(gated_unit(activation, sum.x, sum.y), 0));
    } else {
      float2& target = static_cast<float2*>(out)[pair];
      target = EPILOGUE == ADD_FLOAT ? target + sum : sum;
    }
  }
};

// Call finish(writer). The epilogue is an argument, so one build serves them all.
template <class Finish>
DEVICE void with_writer(int epilogue, void* out, Finish finish) {
  if (epilogue == STORE_HALF) finish(Writer<STORE_HALF>{out});
  else if (epilogue == STORE_FLOAT) finish(Writer<STORE_FLOAT>{out});
  else if (epilogue == ADD_FLOAT) finish(Writer<ADD_FLOAT>{out});
  else finish(Writer<SWIGLU>{out, epilogue});
}

DEVICE float2 bias_of(const float* bias, int channel) {
  return bias ? *reinterpret_cast<const float2*>(bias + channel) : float2{0, 0};
}
