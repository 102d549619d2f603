// out = the sum of routing weight * output over each row's assignments, the likeliest expert first. Bound by memory.
//
//   outputs      f32         [sorted rows][hidden]
//   assignments  Assignment  [rows][top_k]
//   out          f32         [rows][hidden]          with `add`, the sum is added to what is there: the residual
//
// Work:  the grid is (rows, runs of 512 channels). A padding row's sum is zero.
// Needs: hidden % 4 == 0.
#include "common/ptx.cuh"
#include "moe/routing.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) moe_combine(const float* outputs, const Assignment* assignments, int top_k, int hidden, int add,
                            float* out) {
  wait_for_inputs();
  let_next_start();
  const int channel = (blockIdx.y * THREADS + threadIdx.x) * 4;
  if (channel >= hidden) return;
  const Assignment* own = assignments + blockIdx.x * top_k;
  float4* target = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * hidden + channel);
  const float4 before = add ? *target : float4{};

  float4 sum = {};
  const int count = own->sorted_row == NOWHERE ? 0 : top_k;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float4 y = *reinterpret_cast<const float4*>(outputs + size_t(own[i].sorted_row) * hidden + channel);
    const float weight = own[i].weight;
    sum = {fmaf(weight, y.x, sum.x), fmaf(weight, y.y, sum.y), fmaf(weight, y.z, sum.z), fmaf(weight, y.w, sum.w)};
  }
  *target = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
}
