// GPTQ's inner loop: rounds a run of inputs to codes of 0 to `top`, last to first, each compensating for earlier errors.
//
//   weights, pushed, codes, errors   [inputs][outputs]   `pushed` is the correction for earlier runs' errors
//   feedback                         [inputs][inputs]    [i][j] is the share of input i's error that j takes, i > j
//   groups                           [inputs]            the row of `steps` and `zeros` for each input
//
// Work:    a thread owns an output, so it reads back only errors that it wrote.
// Reference: `Arrays.round_run` in quant/weights/arrays.py.
#include "common/threads.cuh"

constexpr int THREADS = 64;

KERNEL(THREADS) round_run(const float* weights, const float* pushed, const float* feedback, const int* groups,
                          const float* steps, const float* zeros, int inputs, int outputs, int top, u8* codes,
                          float* errors) {
  const int output = blockIdx.x * THREADS + threadIdx.x;
  if (output >= outputs) return;
  for (int j = inputs - 1; j >= 0; --j) {
    const int at = j * outputs + output, grid_at = groups[j] * outputs + output;
    float wanted = weights[at] + pushed[at];
    for (int i = j + 1; i < inputs; ++i) wanted += feedback[i * inputs + j] * errors[i * outputs + output];
    const float step = steps[grid_at], zero = zeros[grid_at];
    const float code = fminf(fmaxf(rintf(wanted / step) + zero, 0), top);
    codes[at] = static_cast<int>(code);
    errors[at] = weights[at] - (code - zero) * step;
  }
}
