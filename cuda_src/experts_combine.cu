// out = the sum of share * output over each row's visits, the likeliest expert first. Bound by memory.
//
//   outputs  f32    [places][hidden]
//   visits   Visit  [rows][chosen]
//   out      f32    [rows][hidden]     with `add`, the sum is added to what is there: the residual
//
// Work:  the grid is (rows, runs of 512 channels). A padding row's sum is zero.
// Needs: hidden % 4 == 0.
#include "ptx.cuh"
#include "routes.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) experts_combine(const float* outputs, const Visit* visits, int chosen, int hidden, int add,
                                float* out) {
  wait_for_inputs();
  let_next_start();
  const int channel = (blockIdx.y * THREADS + threadIdx.x) * 4;
  if (channel >= hidden) return;
  const Visit* own = visits + blockIdx.x * chosen;
  float4* target = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * hidden + channel);
  const float4 before = add ? *target : float4{};

  float4 sum = {};
  const int count = own->place == NOWHERE ? 0 : chosen;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float4 y = *reinterpret_cast<const float4*>(outputs + size_t(own[i].place) * hidden + channel);
    const float share = own[i].share;
    sum = {fmaf(share, y.x, sum.x), fmaf(share, y.y, sum.y), fmaf(share, y.z, sum.z), fmaf(share, y.w, sum.w)};
  }
  *target = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
}
