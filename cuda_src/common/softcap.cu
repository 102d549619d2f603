// logits = cap * tanh(logits / cap), in place. Bound by L2, where the head has just left them.
//
// A logit that is not finite becomes NaN, so that the sampler still sees the overflow.
//
// Work: a thread takes a pair. Reference: gpu/cpu/device.py.
#include "common/sigmoid.cuh"

constexpr int THREADS = 256;

DEVICE float capped(float logit, float cap) { return cap * (2 * sigmoid(logit * (2 / cap)) - 1) + logit * 0; }

KERNEL(THREADS) softcap(float* logits, int pairs, float cap) {
  wait_for_inputs();
  let_next_start();
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= pairs) return;
  float2* row = reinterpret_cast<float2*>(logits) + size_t(blockIdx.y) * pairs;
  row[index] = {capped(row[index].x, cap), capped(row[index].y, cap)};
}
