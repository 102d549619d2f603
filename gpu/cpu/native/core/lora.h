// out = epilogue(sums + scale * B A x), by each row's own adapter. gpu/lora.py has the layouts, and
// gpu/cpu/lora.py is the reference.
//
// Work:   first A x, where a task has a segment and four rows of A. Then B and the epilogue, where it has a
//         segment and a run of one part's outputs, or of both gate's and up's. A task's weights stay in the
//         cache for all of its rows.
// Speed:  bound by reading the adapters that are in use.
#pragma once

#include "matmul.h"

struct AddLora {
  static constexpr int MAX_PARTS = 4, SEGMENT_ROWS = 32, COLUMN_STEP = 64;
  static constexpr int TASK_RANKS = 4, TASK_COLUMNS = 256, TILE_ROWS = 4;
  // The vectors of weights that a tile takes at once, each widened once for all of its rows.
  static constexpr int tile_vectors(int rows) { return rows * 4 <= REGISTERS / 2 ? 4 : 2; }

  struct Factor {
    int32_t rank;
    float scale;
  };
  struct Segment {
    int32_t slot, first, rows, total;
  };

  int64_t inputs;
  const float* x;
  Norm norm;
  const void *a, *b;
  int64_t bits;
  const Factor* factors;
  int64_t parts, rank, widths[MAX_PARTS];
  const Segment* segments;
  const int32_t* order;
  const float* sums;
  int64_t sums_width;
  Epilogue epilogue;
  float* out;
  int64_t out_width;
  float* workspace;  // scale * A x, as [segments][parts][SEGMENT_ROWS][rank]
  int64_t workspace_bytes;

  void run(Threads& threads) const { bits == 16 ? run<Half>(threads) : run<float>(threads); }

  template <class T>
  void run(Threads& threads) const {
    const int64_t room = SEGMENT_ROWS * rank, at_once = workspace_bytes / (4 * parts * room);
    const int64_t shrinks = rank / TASK_RANKS;
    int64_t expands = 0;
    for (int part = 0; part < (gated() ? 1 : parts); part++) expands += ceil_div(widths[part], TASK_COLUMNS);

    for (int64_t first = 0; first < segments->total; first += at_once) {
      const int64_t count = min(at_once, segments->total - first);
      threads.each(count * parts * shrinks, [&](int64_t task) {
        const int64_t index = task / shrinks;
        shrink<T>(segments[first + index / parts], index % parts, task % shrinks * TASK_RANKS, workspace + index * room);
      });
      threads.each(count * expands, [&](int64_t task) {
        int64_t part = 0, own = task % expands;
        for (; own * TASK_COLUMNS >= widths[part]; part++) own -= ceil_div(widths[part], TASK_COLUMNS);
        expand<T>(segments[first + task / expands], part, own * TASK_COLUMNS, workspace + task / expands * parts * room);
      });
    }
  }

  bool gated() const { return epilogue >= Epilogue::SWIGLU; }
  Factor factor(const Segment& segment, int64_t part) const {
    return segment.slot < 0 ? Factor{} : factors[segment.slot * parts + part];
  }
  static int64_t padded(int64_t size) { return ceil_div(size, COLUMN_STEP) * COLUMN_STEP; }

  // Where a part begins: in a row of the sums, or in one of B.
  int64_t start(int64_t part, bool in_b) const {
    int64_t column = 0;
    for (int each = 0; each < part; each++) column += in_b ? padded(widths[each]) : widths[each];
    return column;
  }

  // Up to LANES floats. Lanes past `count` are zeros, and their memory is not touched.
  static INLINE Floats some(const float* from, int64_t count) {
    if (count >= LANES) return floats(from);
    Floats values = {};
    memcpy(&values, from, count * sizeof(float));
    return values;
  }

  template <class T, int ROWS = TILE_ROWS>
  void shrink(const Segment& segment, int64_t part, int64_t first, float* low, int row = 0) const {
    const Factor own = factor(segment, part);
    if (first >= own.rank) return;
    const T* matrix = (const T*)a + ((segment.slot * parts + part) * rank + first) * padded(inputs);
    for (; row + ROWS <= segment.rows; row += ROWS) {
      Input rows[ROWS];
      for (int r = 0; r < ROWS; r++) rows[r] = norm.of(x + order[segment.first + row + r] * inputs, inputs);
      Floats totals[ROWS][TASK_RANKS];
      for (int each = 0; each < TASK_RANKS; each += tile_vectors(ROWS))
        norm.gain ? dots<T, ROWS, true>(rows, matrix, each, totals) : dots<T, ROWS, false>(rows, matrix, each, totals);
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats folded = fold<TASK_RANKS>(totals[r]);
        UNROLL for (int lanes = LANES; lanes > TASK_RANKS; lanes /= 2) folded = pairwise(folded, folded, plus);
        folded *= own.scale;
        memcpy(low + (row + r) * rank + first, &folded, TASK_RANKS * sizeof(float));
      }
    }
    if constexpr (ROWS > 1) shrink<T, ROWS / 2>(segment, part, first, low, row);
  }

  // Of each row with some rows of `matrix`, from `first` on. The lanes are still to be added up.
  template <class T, int ROWS, bool NORMED>
  void dots(const Input* rows, const T* matrix, int first, Floats (*totals)[TASK_RANKS]) const {
    constexpr int VECTORS = tile_vectors(ROWS);
    const int64_t stride = padded(inputs);
    matrix += first * stride;
    Floats own[ROWS][VECTORS] = {};
    auto add = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      Floats weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = floats(matrix + v * stride + at);
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats values = some(rows[r].values + at, count);
        if (NORMED) values = values * rows[r].inverse_rms * some(norm.gain + at, count);
        UNROLL for (int v = 0; v < VECTORS; v++) own[r][v] = fma(values, weights[v], own[r][v]);
      }
    };
    int64_t at = 0;
    for (; at + LANES <= inputs; at += LANES) {
      prefetch<T, VECTORS>(matrix, TASK_RANKS * stride + VECTORS * at);  // the next task's rows, end to end
      add(at, LANES);
    }
    if (at < inputs) add(at, inputs - at);
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) totals[r][first + v] = own[r][v];
  }

  template <class T>
  void expand(const Segment& segment, int64_t part, int64_t first, const float* low) const {
    alignas(64) float updates[2][SEGMENT_ROWS][TASK_COLUMNS];  // the second is up's
    const int64_t count = min<int64_t>(TASK_COLUMNS, widths[part] - first), stride = start(parts, true);
    int ranks[2] = {};
    for (int side = 0; side <= gated(); side++)
      if ((ranks[side] = factor(segment, part + side).rank)) {
        const T* matrix = (const T*)b + segment.slot * rank * stride + start(part + side, true) + first;
        multiply(matrix, stride, count, ranks[side], low + (part + side) * SEGMENT_ROWS * rank, segment.rows, updates[side]);
      }
    const int64_t column = start(part, false) + first;
    for (int row = 0; row < segment.rows; row++) {
      const float* from = sums + order[segment.first + row] * sums_width + column;
      float* to = out + order[segment.first + row] * out_width + column;
      auto finish = [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
        auto sum = [&](int side) __attribute__((always_inline)) {
          const Floats values = some(from + side * widths[0] + at, lanes);
          return ranks[side] ? values + floats(updates[side][row] + at) : values;
        };
        Floats values = sum(0);
        if (gated()) values = gated_unit(epilogue, values, sum(1));
        if (epilogue == Epilogue::ADD) values = some(to + at, lanes) + values;
        memcpy(to + at, &values, lanes * sizeof(float));
      };
      int64_t at = 0;
      for (; at + LANES <= count; at += LANES) finish(at, LANES);
      if (at < count) finish(at, count - at);
    }
  }

  // updates[row][column] = the sum over k of low[row][k] * matrix[k][column], in the order of k.
  template <class T, int ROWS = TILE_ROWS>
  void multiply(const T* matrix, int64_t stride, int64_t count, int ranks, const float* low, int rows,
                float (*updates)[TASK_COLUMNS], int row = 0) const {
    constexpr int VECTORS = tile_vectors(ROWS);
    for (; row + ROWS <= rows; row += ROWS)
      for (int64_t at = 0; at < count; at += VECTORS * LANES) {
        Floats totals[ROWS][VECTORS] = {};
        for (int k = 0; k < ranks; k++) {
          const T* weights = matrix + k * stride + at;
          prefetch<T, VECTORS>(weights, TASK_COLUMNS);  // the next task's
          UNROLL for (int v = 0; v < VECTORS; v++) UNROLL for (int r = 0; r < ROWS; r++) {
            totals[r][v] = fma(splat(low[(row + r) * rank + k]), floats(weights + v * LANES), totals[r][v]);
          }
        }
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
          put(updates[row + r] + at + v * LANES, totals[r][v]);
        }
      }
    if constexpr (ROWS > 1) multiply<T, ROWS / 2>(matrix, stride, count, ranks, low, rows, updates, row);
  }

  // It may lie past the array's end.
  template <class T, int VECTORS>
  static INLINE void prefetch(const T* from, int64_t ahead) {
    UNROLL for (size_t line = 0; line < VECTORS * LANES * sizeof(T); line += 64)
      __builtin_prefetch((const void*)(uintptr_t(from) + ahead * sizeof(T) + line), 0, 2);
  }
};
