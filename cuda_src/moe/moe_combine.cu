// out = the sum of routing weight * output over each row's assignments, the likeliest expert first. Bound by memory.
//
//   outputs      f32         [sorted rows][hidden]
//   assignments  Assignment  [rows][top_k]
//   shared_out   f32         [rows][hidden]          of a shared expert, which comes last; or null
//   logits       f32         [rows][logits_width]    the sigmoid of column `experts` is the shared expert's weight
//   out          f32         [rows][hidden]          with `add`, the sum is added to what is there: the residual
//
// Work:  the grid is (rows, runs of 512 channels). A padding row's sum is zero.
// Needs: hidden % 4 == 0.
#include "common/sigmoid.cuh"
#include "moe/routing.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) moe_combine(const float* outputs, const Assignment* assignments, int top_k, int hidden,
                            const float* shared_out, const float* logits, int logits_width, int experts, int add,
                            float* out) {
  wait_for_inputs();
  let_next_start();
  const int channel = (blockIdx.y * THREADS + threadIdx.x) * 4;
  if (channel >= hidden) return;
  const Assignment* own = assignments + blockIdx.x * top_k;
  float4* target = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * hidden + channel);
  const float4 before = add ? *target : float4{};

  float4 sum = {};
  const auto take = [&](const float* row, float weight) {
    const float4 y = *reinterpret_cast<const float4*>(row + channel);
    sum = {fmaf(weight, y.x, sum.x), fmaf(weight, y.y, sum.y), fmaf(weight, y.z, sum.z), fmaf(weight, y.w, sum.w)};
  };
  const int count = own->sorted_row == NOWHERE ? 0 : top_k;
#pragma unroll 4
  for (int i = 0; i < count; ++i) take(outputs + size_t(own[i].sorted_row) * hidden, own[i].weight);
  if (shared_out && count)
    take(shared_out + size_t(blockIdx.x) * hidden, sigmoid(logits[size_t(blockIdx.x) * logits_width + experts]));
  *target = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
}
