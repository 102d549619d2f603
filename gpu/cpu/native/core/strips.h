// How a weight matrix lies in memory, and the repacking that puts it so.
//
// A strip is two vectors of outputs by all the inputs, in the order that a kernel reads them. Each lane has
// an output to itself, so no sum crosses lanes. In a gated matrix the first vector is gate and the second up;
// otherwise they are neighbours. Outputs and inputs past the matrix's edge are zeros.
// The header of each format, in formats/, has its bytes.
#pragma once

#include "threads.h"

constexpr int STRIP = 2 * LANES;

struct Format;  // tiles.h

struct Matrix {
  uint8_t* strips;  // of each expert in turn
  const Format* format;
  int64_t outputs, inputs, group, gated, strip_bytes, expert_bytes;

  int64_t width() const { return gated ? outputs / 2 : outputs; }  // of gate, or of everything
  int64_t strip_count() const { return ceil_div(width(), gated ? LANES : STRIP); }
};

// Copies a piece of a checkpoint's matrix into zeroed strips. Strides are in bytes, from row to row.
struct Repack {
  Matrix matrix;
  int64_t first, count;  // the piece's outputs, counted within gate or up if the matrix is gated
  int64_t is_up;
  const uint8_t* values;
  int64_t stride;
  const uint8_t* scales;
  int64_t scales_stride;
  const uint8_t* zeros;
  int64_t zeros_stride;

  void run(Threads& threads) const;

  struct Target {
    uint8_t* strip;
    int64_t column;  // vector * LANES + lane
  };

  Target target_of(int64_t own) const {
    int64_t output = first + own, columns = matrix.gated ? LANES : STRIP;
    return {matrix.strips + output / columns * matrix.strip_bytes, output % columns + is_up * LANES};
  }
};

// The weights of some outputs of a matrix that is not gated: the rows of an embedding.
struct Lookup {
  Matrix matrix;
  int64_t count;
  const int64_t* outputs;
  float* out;

  void run(Threads& threads) const;
};
