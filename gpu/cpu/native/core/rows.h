// Operations on one row at a time: RMSNorm, QK norm and the permutation of columns. References: gpu/cpu.
#pragma once

#include <cmath>

#include "inputs.h"
#include "threads.h"

struct Norm {
  const float* gain;  // null for no norm
  double epsilon;

  Input of(const float* x, int64_t count) const {
    if (!gain) return {x, nullptr, 1};
    Floats squares = {};
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) squares = fma(floats(x + at), floats(x + at), squares);
    float sum = sum_of(squares);
    for (; at < count; at++) sum += x[at] * x[at];
    return {x, gain, 1 / sqrtf(sum / count + float(epsilon))};
  }
};

struct AddNorm {
  int64_t rows, hidden;
  const float *partial, *bias;
  float* residual;
  Norm norm;
  float* out;

  void run(Threads& threads) const {
    threads.each(rows, [&](int64_t row) {
      float* own = residual + row * hidden;
      const float* sums = partial + row * hidden;
      // In the order of a matmul that adds to the residual itself, so that the two give the same bits.
      for (int64_t at = 0; at < hidden; at++) own[at] += bias ? sums[at] + bias[at] : sums[at];
      norm.of(own, hidden).copy(0, hidden, out + row * hidden);
    });
  }
};

// It works in `partial`, which it spoils.
struct SandwichNorm {
  int64_t rows, hidden;
  float* partial;
  const float* bias;
  Norm branches[2];  // with no gains if there is one branch
  Norm of_update;
  double scale;
  float* residual;
  Norm norm;
  float* out;  // or null

  void run(Threads& threads) const {
    threads.each(rows, [&](int64_t row) {
      float *own = residual + row * hidden, *update = partial + row * hidden;
      for (int64_t at = 0; bias && at < hidden; at++) update[at] += bias[at];
      if (branches[0].gain) {
        const Input first = branches[0].of(update, hidden), second = branches[1].of(update + rows * hidden, hidden);
        for (int64_t at = 0; at < hidden; at++) update[at] = normed(first, at) + normed(second, at);
      }
      const Input sum = of_update.of(update, hidden);
      for (int64_t at = 0; at < hidden; at++) own[at] = (own[at] + normed(sum, at)) * float(scale);
      if (out) norm.of(own, hidden).copy(0, hidden, out + row * hidden);
    });
  }

  static INLINE float normed(const Input& x, int64_t at) { return x.values[at] * x.inverse_rms * x.gain[at]; }
};

struct Reorder {
  int64_t rows, inputs, outputs;
  const float* x;
  Norm norm;
  const int32_t* order;
  float* out;

  void run(Threads& threads) const {
    threads.each(rows, [&](int64_t row) {
      Input input = norm.of(x + row * inputs, inputs);
      for (int64_t at = 0; at < outputs; at++) input.copy(order[at], 1, out + row * outputs + at);
    });
  }
};
