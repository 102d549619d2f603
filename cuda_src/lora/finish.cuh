// A matmul's epilogues (gemm/epilogue.cuh), for four neighbouring columns of sums that are already in memory.
#pragma once
#include "gemm/epilogue.cuh"
#include "lora/segments.cuh"

// A part may have any width, so only the first `count` of a lane's four exist, and they need not be aligned.
struct Quad {
  int column, count;
  bool whole;  // all four exist, at a multiple of four in every row

  DEVICE float4 load(const float* values) const {
    if (whole) return *reinterpret_cast<const float4*>(values);
    return {values[0], count > 1 ? values[1] : 0, count > 2 ? values[2] : 0, count > 3 ? values[3] : 0};
  }

  template <class T>
  DEVICE static void store_some(T* values, int count, T a, T b, T c, T d) {
    values[0] = a;
    if (count > 1) values[1] = b;
    if (count > 2) values[2] = c;
    if (count > 3) values[3] = d;
  }

  // `index` counts the sums. A gated epilogue takes (gate, up, gate, up).
  DEVICE void finish(int epilogue, void* out, size_t index, float4 sums) const {
    if (epilogue == STORE_FLOAT || epilogue == ADD_FLOAT) {
      float* target = static_cast<float*>(out) + index;
      if (epilogue == ADD_FLOAT) sums = load(target) + sums;
      if (whole) *reinterpret_cast<float4*>(target) = sums;
      else store_some(target, count, sums.x, sums.y, sums.z, sums.w);
    } else if (epilogue == STORE_HALF) {
      u16* target = static_cast<u16*>(out) + index;
      const half2 low = pack(sums.x, sums.y), high = pack(sums.z, sums.w);
      if (whole) *reinterpret_cast<uint2*>(target) = {low, high};
      else store_some<u16>(target, count, low, low >> 16, high, high >> 16);
    } else {
      u16* target = static_cast<u16*>(out) + index / 2;
      const half2 pair = pack(gated_unit(epilogue, sums.x, sums.y), gated_unit(epilogue, sums.z, sums.w));
      if (whole) *reinterpret_cast<half2*>(target) = pair;
      else store_some<u16>(target, count / 2, pair, pair >> 16, 0, 0);
    }
  }
};

DEVICE bool is_gated(int epilogue) { return epilogue == SWIGLU || epilogue == GEGLU || epilogue == CLAMPED_SWIGLU; }
