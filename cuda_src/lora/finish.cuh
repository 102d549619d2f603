// A matmul's epilogues (gemm/epilogue.cuh), for four neighbouring columns of sums that are already in memory.
#pragma once
#include "gemm/epilogue.cuh"
#include "lora/segments.cuh"

DEVICE bool is_gated(int epilogue) { return epilogue == SWIGLU || epilogue == GEGLU || epilogue == CLAMPED_SWIGLU; }

using Values = float4[2 * ROW_TILES];  // a lane's four columns, in each of its rows

// A part may have any width, so only the first `count` of a lane's four exist, and they need not be aligned.
// `each_row(use)` calls use(i, the index of values[i] among the sums) in an unrolled loop. Every choice is made
// outside that loop, so that its loads go out together and it jumps over no code.
struct Quad {
  int column, count;
  bool whole;  // all four exist, at a multiple of four in every row

  template <class Rows>
  DEVICE void load(Values& values, const float* sums, Rows each_row) const {
    if (whole) each_row([&](int i, size_t at) { values[i] = Whole().load(sums + at); });
    else if (count > 0) each_row([&](int i, size_t at) { values[i] = Some{count}.load(sums + at); });
  }

  template <class Rows>
  DEVICE void finish(const Values& values, int epilogue, void* out, Rows each_row) const {
    if (whole) finish_by(Whole(), values, epilogue, out, each_row);
    else if (count > 0) finish_by(Some{count}, values, epilogue, out, each_row);
  }

 private:
  struct Whole {
    DEVICE float4 load(const float* from) const { return *reinterpret_cast<const float4*>(from); }
    DEVICE void store(float* to, float4 v) const { *reinterpret_cast<float4*>(to) = v; }
    DEVICE void store(u16* to, half2 low, half2 high) const { *reinterpret_cast<uint2*>(to) = {low, high}; }
    DEVICE void store_gated(u16* to, half2 pair) const { *reinterpret_cast<half2*>(to) = pair; }
  };

  struct Some {
    int count;

    DEVICE float4 load(const float* from) const {
      return {from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
    }
    template <class T>
    DEVICE void store_each(T* to, T a, T b, T c, T d) const {
      to[0] = a;
      if (count > 1) to[1] = b;
      if (count > 2) to[2] = c;
      if (count > 3) to[3] = d;
    }
    DEVICE void store(float* to, float4 v) const { store_each(to, v.x, v.y, v.z, v.w); }
    DEVICE void store(u16* to, half2 low, half2 high) const { store_each<u16>(to, low, low >> 16, high, high >> 16); }
    DEVICE void store_gated(u16* to, half2 pair) const {
      to[0] = pair;
      if (count > 2) to[1] = pair >> 16;
    }
  };

  // A gated epilogue takes (gate, up, gate, up).
  template <class Access, class Rows>
  DEVICE static void finish_by(Access access, const Values& v, int epilogue, void* out, Rows each_row) {
    float* floats = static_cast<float*>(out);
    u16* halves = static_cast<u16*>(out);
    if (epilogue == STORE_HALF) {
      each_row([&](int i, size_t at) { access.store(halves + at, pack(v[i].x, v[i].y), pack(v[i].z, v[i].w)); });
    } else if (is_gated(epilogue)) {
      each_row([&](int i, size_t at) {
        const float first = gated_unit(epilogue, v[i].x, v[i].y), second = gated_unit(epilogue, v[i].z, v[i].w);
        access.store_gated(halves + at / 2, pack(first, second));
      });
    } else {
      const bool adds = epilogue == ADD_FLOAT;
      Values before = {};
      if (adds) each_row([&](int i, size_t at) { before[i] = access.load(floats + at); });
      each_row([&](int i, size_t at) { access.store(floats + at, adds ? before[i] + v[i] : v[i]); });
    }
  }
};
