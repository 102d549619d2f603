// A matmul for each head, out[row][head] = weights[head] * x[row][head]. Reference: gpu/cpu/latent.py.
//
//   x        float  [rows][heads][width]      only the first `inputs` of a head are read
//   weights  [heads][outputs][inputs], in halves or floats
//   out      float  [rows][heads][outputs]
//
// Work:   a task has 16 outputs of one head, whose weights stay in the cache for all the rows.
// Needs:  inputs and outputs are multiples of 16.
#pragma once

#include "threads.h"

struct MatmulHeads {
  int64_t rows, heads, width, outputs, inputs;
  const float* x;
  const void* weights;
  int64_t bits;
  float* out;

  static constexpr int TASK_OUTPUTS = 16, TILE_ROWS = REGISTERS == 32 ? 4 : 2;

  void run(Threads& threads) const {
    threads.each(heads * outputs / TASK_OUTPUTS, [&](int64_t task) {
      for (int64_t first = task * TASK_OUTPUTS; first < (task + 1) * TASK_OUTPUTS; first += LANES)
        bits == 16 ? multiply<Half, TILE_ROWS>(0, first) : multiply<float, TILE_ROWS>(0, first);
    });
  }

  // LANES outputs from `first`, which counts over all the heads, for the rows from `row` on.
  template <class T, int ROWS>
  void multiply(int64_t row, int64_t first) const {
    for (; row + ROWS <= rows; row += ROWS) {
      const float* own = x + (row * heads + first / outputs) * width;
      Floats fours[ROWS][LANES / 4];
      for (int four = 0; four < LANES / 4; four++) {
        const T* matrix = (const T*)weights + (first + 4 * four) * inputs;
        Floats sums[ROWS][4] = {};
        for (int64_t at = 0; at < inputs; at += LANES)
          UNROLL for (int each = 0; each < 4; each++) UNROLL for (int r = 0; r < ROWS; r++) {
            sums[r][each] =
                fma(floats(own + r * heads * width + at), floats(matrix + each * inputs + at), sums[r][each]);
          }
        UNROLL for (int r = 0; r < ROWS; r++) fours[r][four] = fold<4>(sums[r]);
      }
      for (int r = 0; r < ROWS; r++) put(out + (row + r) * heads * outputs + first, fold<LANES / 4>(fours[r]));
    }
    if constexpr (ROWS > 1) multiply<T, 1>(row, first);
  }
};
