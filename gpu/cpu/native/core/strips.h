// How a weight matrix lies in memory, and the repacking that puts it so.
//
// A strip is two vectors of outputs by all the inputs, in the order that a kernel reads them. Each lane has
// an output to itself, so no sum crosses lanes. In a gated matrix the first vector is gate and the second up;
// otherwise they are neighbours. Outputs and inputs past the matrix's edge are zeros.
//
//   int4    for each group: Half scales[2][LANES], u8 zeros[LANES], u32 codes[group / 8][2][LANES]
//           Byte b of a word has input b in its low nibble and input 4 + b in its high one.
//           A byte of zeros has the first vector's in its low nibble.
//   int8    float scales[2][LANES], then u8 codes[inputs / 4][2][LANES][4], each 128 more than the weight
//   dense   values[inputs][2][LANES], in the checkpoint's type
#pragma once

#include "threads.h"

constexpr int STRIP = 2 * LANES;
constexpr int GROUP_HEADER = 5 * LANES;

enum class Format : int64_t { INT4, INT8, HALF, BFLOAT, FLOAT };

struct Matrix {
  uint8_t* strips;  // of each expert in turn
  Format format;
  int64_t outputs, inputs, group, gated, strip_bytes, expert_bytes;

  int64_t width() const { return gated ? outputs / 2 : outputs; }  // of gate, or of everything
  int64_t strip_count() const { return ceil_div(width(), gated ? LANES : STRIP); }
};

// Where one input's weights lie in any int4 strip.
struct Int4Place {
  int32_t header, words;  // bytes to its group's scales, and to the first output's word
  int32_t shift;          // within a word

  static Int4Place of(int input, int group) {
    const int header = input / group * (GROUP_HEADER + group * LANES);
    return {header, header + GROUP_HEADER + input % group / 8 * 4 * STRIP, shift_of(input % 8)};
  }

  static constexpr int shift_of(int of_eight) { return of_eight % 4 * 8 + of_eight / 4 * 4; }
};

// Copies a piece of a checkpoint's matrix into zeroed strips. Strides are in bytes.
struct Repack {
  Matrix matrix;
  int64_t first, count;  // the piece's outputs, counted within gate or up if the matrix is gated
  int64_t is_up;
  const uint8_t* values;  // int4: AWQ's u32 [inputs][count / 8]. Otherwise [count][inputs].
  int64_t stride;
  const uint8_t* scales;  // int4: Half [groups][count]. int8: float [count].
  int64_t scales_stride;
  const uint8_t* zeros;  // u32 [groups][count / 8]
  int64_t zeros_stride;

  void run(Threads& threads) const {
    // A task has whole strips, since two outputs share a byte of zeros. 128 of AWQ's fill a cache line.
    constexpr int OUTPUTS = 128;
    threads.each(ceil_div(first + count, OUTPUTS) - first / OUTPUTS, [&](int64_t task) {
      int64_t start = (first / OUTPUTS + task) * OUTPUTS - first;
      int64_t from = max<int64_t>(start, 0), to = min(start + OUTPUTS, count);
      if (matrix.format == Format::INT4) int4(from, to);
      else if (matrix.format == Format::INT8) int8(from, to);
      else if (matrix.format == Format::FLOAT) dense<uint32_t>(from, to);
      else dense<uint16_t>(from, to);
    });
  }

  struct Place {
    uint8_t* strip;
    int64_t column;  // vector * LANES + lane
  };

  Place place_of(int64_t own) const {
    int64_t output = first + own, columns = matrix.gated ? LANES : STRIP;
    return {matrix.strips + output / columns * matrix.strip_bytes, output % columns + is_up * LANES};
  }

  void int4(int64_t from, int64_t to) const {
    static constexpr int SHIFTS[8] = {0, 16, 4, 20, 8, 24, 12, 28};  // of each output in one of AWQ's words
    Place places[128];
    for (int64_t own = from; own < to; own++) places[own - from] = place_of(own);
    for (int64_t input = 0; input < matrix.inputs; input += 8) {
      int64_t group = input / matrix.group, within = input % matrix.group;
      const auto [header, first_word, _] = Int4Place::of(input, matrix.group);
      for (int64_t own = from; own < to; own += 8) {
        uint32_t words[8] = {};
        UNROLL for (int row = 0; row < 8; row++) {
          uint32_t word = load<uint32_t>(values + (input + row) * stride + own / 2);
          for (int each = 0; each < 8; each++)
            words[each] |= (word >> SHIFTS[each] & 15) << Int4Place::shift_of(row);
        }
        for (int each = 0; each < 8; each++) {
          auto [strip, column] = places[own - from + each];
          store(strip + first_word + 4 * column, words[each]);
          if (within) continue;
          uint32_t zero = load<uint32_t>(zeros + group * zeros_stride + own / 2) >> SHIFTS[each] & 15;
          store(strip + header + 2 * column, load<Half>(scales + group * scales_stride + 2 * (own + each)));
          strip[header + 2 * STRIP + column % LANES] |= zero << column / LANES * 4;
        }
      }
    }
  }

  void int8(int64_t from, int64_t to) const {
    for (int64_t own = from; own < to; own++) {
      auto [strip, column] = place_of(own);
      store(strip + 4 * column, load<float>(scales + own * scales_stride));
      for (int64_t input = 0; input < matrix.inputs; input++)
        strip[4 * (STRIP + input / 4 * STRIP + column) + input % 4] = values[own * stride + input] ^ 0x80;
    }
  }

  template <class T>
  void dense(int64_t from, int64_t to) const {
    for (int64_t start = 0; start < matrix.inputs; start += 128)  // so that the lines written stay in L1
      for (int64_t own = from; own < to; own++) {
        auto [strip, column] = place_of(own);
        const uint8_t* row = values + own * stride;
        for (int64_t input = start, stop = min(start + 128, matrix.inputs); input < stop; input++)
          store((T*)strip + input * STRIP + column, load<T>(row + input * sizeof(T)));
      }
  }
};
