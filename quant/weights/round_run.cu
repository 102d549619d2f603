// GPTQ's inner loop: rounds a run of inputs to codes of 0 to `top`, last to first, each compensating for earlier errors.
//
//   errors     [inputs][columns]   on entry, the codes before rounding. Each then loses its rounded code.
//   codes      [inputs][columns]   a column is one output on one grid
//   feedback   [inputs][inputs]    [j][i] is the share of input i's error that j takes, for i > j. [j][j] is 1.
//
// Work:    a thread owns a column, so it reads back only errors that it wrote.
// Reference: `Arrays.round_run` in quant/weights/arrays.py.
#include "common/threads.cuh"

constexpr int THREADS = 64;

KERNEL(THREADS) round_run(const float* feedback, int inputs, int columns, int top, float* codes, float* errors) {
  const int column = blockIdx.x * THREADS + threadIdx.x;
  if (column >= columns) return;
  for (int j = inputs - 1; j >= 0; --j) {
    float wanted = 0;
    for (int i = j; i < inputs; ++i) wanted += feedback[j * inputs + i] * errors[i * columns + column];
    const float code = fminf(fmaxf(rintf(wanted), 0), top);
    codes[j * columns + column] = code;
    errors[j * columns + column] -= code;
  }
}
