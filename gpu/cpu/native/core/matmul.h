// out = epilogue(norm(x) * W^T), for one matrix or for a stack of experts. Reference: gpu/cpu/matmul.py.
//
// Work:   the rows' inputs are prepared once, as many as the workspace holds. Then a task multiplies one
//         strip by all of an expert's rows, a tile at a time, so the strip comes from memory once.
// Speed:  bound by memory for one tile, and by arithmetic beyond a few.
#pragma once

#include "experts.h"
#include "rows.h"
#include "tiles.h"

enum class Epilogue : int64_t { STORE, ADD, SWIGLU, GEGLU, CLAMPED_SWIGLU };  // the last three are gated

// Each activation is gate * sigmoid(logit). The clamps keep a NaN.
INLINE Floats gated_unit(Epilogue epilogue, Floats gate, Floats up) {
  Floats logit = gate;
  if (epilogue == Epilogue::GEGLU) logit = 1.59576912f * gate * (1 + 0.044715f * gate * gate);
  if (epilogue == Epilogue::CLAMPED_SWIGLU) {
    gate = gate > 7 ? splat(7) : gate;
    up = 1 + (up > 7 ? splat(7) : up < -7 ? splat(-7) : up);
    logit = 1.702f * gate;
  }
  return gate / (1 + exp(-logit)) * up;
}

constexpr int PREFETCH_BYTES = 4096;

struct Matmul {
  Matrix matrix;
  int64_t rows;
  const float* x;
  const int32_t* row_indices;  // the row of x for each row of out, or null
  Norm norm;
  const ExpertTile* expert_tiles;  // null for a single matrix
  const float* bias;               // each expert's in turn, or null
  Epilogue epilogue;
  float* out;
  int64_t out_width;
  uint8_t* workspace;
  int64_t workspace_bytes;

  void run(Threads& threads) const {
    const ExpertTile whole = {0, 0, int32_t(rows), 1};
    const ExpertTile *next = expert_tiles ? expert_tiles : &whole, *end = next + next->total;
    const int64_t live = next < end ? end[-1].first + end[-1].tokens : 0;
    if (!live) return;
    const Format& format = *matrix.format;
    const int64_t stride = format.input_bytes(matrix), strips = matrix.strip_count();
    const int64_t at_once = ceil_div(live, ceil_div(live, workspace_bytes / stride));

    for (int64_t first = 0; first < live; first += at_once) {
      const int64_t stop = min(first + at_once, live);
      threads.each(stop - first, [&](int64_t index) {
        const float* row = x + (row_indices ? row_indices[first + index] : first + index) * matrix.inputs;
        format.prepare(matrix, norm.of(row, matrix.inputs), workspace + index * stride);
      });
      while (next->first + next->tokens <= first) next++;
      int64_t count = 1;
      while (next + count < end && next[count].first < stop) count++;
      threads.each(count * strips, [&](int64_t task) {
        const ExpertTile& own = next[task / strips];
        int64_t from = max<int64_t>(own.first, first), to = min<int64_t>(own.first + own.tokens, stop);
        multiply(own.expert, task % strips, from, to, workspace + (from - first) * stride, stride);
      });
    }
  }

  void multiply(int64_t expert, int64_t index, int64_t from, int64_t to, const uint8_t* inputs,
                int64_t stride) const {
    const Format& format = *matrix.format;
    const uint8_t* strip = matrix.strips + expert * matrix.expert_bytes + index * matrix.strip_bytes;
    const int64_t tiles = ceil_div(to - from, format.max_tokens);
    alignas(64) float sums[MAX_TILE_TOKENS][STRIP];
    for (int64_t tile = 0, row = from; tile < tiles; tile++) {
      // One tile reads just ahead of itself. Several share the fetching of the next strip.
      int64_t ahead = tiles == 1 ? PREFETCH_BYTES : matrix.strip_bytes + matrix.strip_bytes * tile / tiles;
      Prefetch prefetch = {uintptr_t(strip) + ahead, uint64_t(ceil_div(64, tiles))};
      int64_t tokens = ceil_div(to - row, tiles - tile);
      format.tiles[tokens - 1](matrix, {strip, inputs + (row - from) * stride, stride, prefetch, sums});
      for (int64_t token = 0; token < tokens; token++, row++)
        finish(sums[token], expert, index, out + row * out_width);
    }
  }

  void finish(float* sums, int64_t expert, int64_t strip, float* row) const {
    const int64_t width = matrix.width();
    for (int side = 0; side < 2; side++) {
      int64_t first = matrix.gated ? strip * LANES : strip * STRIP + side * LANES;
      int64_t count = min<int64_t>(LANES, width - first), column = first + (matrix.gated ? side * width : 0);
      float* own = sums + side * LANES;
      for (int64_t at = 0; bias && at < count; at++) own[at] += bias[expert * matrix.outputs + column + at];
      if (epilogue >= Epilogue::SWIGLU) {
        if (!side) continue;
        put(own, gated_unit(epilogue, floats(sums), floats(own)));
        column = first;
      }
      const bool adds = epilogue == Epilogue::ADD;
      if (count == LANES) put(row + column, adds ? floats(row + column) + floats(own) : floats(own));
      else
        for (int64_t at = 0; at < count; at++) row[column + at] = adds ? row[column + at] + own[at] : own[at];
    }
  }
};
