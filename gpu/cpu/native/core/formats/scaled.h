// FP8, FP4, and 8-bit integers in groups. The input stays in float32. Reference: gpu/formats/scaled.py.
//
//   strip   FP4's float channels[STRIP]; then for each group a header and u16 codes[group * BITS / 16][STRIP]
//           A u16 has neighbouring inputs of one output, the first in its lowest bits.
//   header  FP8: float scales[STRIP]. Integers: those, and u8 zeros[STRIP]. FP4: E5M3 scales[STRIP].
//   Repack  values u8 [count][inputs * BITS / 8], and scales [count][groups] as in the header.
//           Its zeros are the integers' s8 [count][groups], or FP4's channels, float [count].
//
// Shifts and a mask make each code a half: its value times a power of two, which the scale takes back.
#pragma once

#include "../tiles.h"

INLINE Floats floats_of_halves(Shorts halves, int side) {
  return floats((const Half*)&halves + side * LANES);
}

struct Fp8Codes {
  static constexpr int BITS = 8, CHANNEL_BYTES = 0, HEADER_BYTES = 4;  // bytes are for each output
  static constexpr uint8_t FLIP = 0;                                   // of each stored byte

  Floats scales[2];

  static void put_header(const Repack& piece, int64_t own, int64_t group, uint8_t* header, int64_t column) {
    store(header + 4 * column, 0x1p8f * load<float>(piece.scales + own * piece.scales_stride + 4 * group));
  }

  INLINE Fp8Codes(const uint8_t* header) : scales{load<Floats>(header), load<Floats>(header + 4 * LANES)} {}

  INLINE Floats values(Shorts codes, int index, int side) const {
    return floats_of_halves(codes << (8 - 8 * index) >> 1 & int16_t(0xBF80), side);
  }
};

// A byte with no sign is a subnormal half.
struct Int8Codes {
  static constexpr int BITS = 8, CHANNEL_BYTES = 0, HEADER_BYTES = 5;
  static constexpr uint8_t FLIP = 0x80;

  Floats scales[2], zeros[2];

  static void put_header(const Repack& piece, int64_t own, int64_t group, uint8_t* header, int64_t column) {
    store(header + 4 * column, 0x1p24f * load<float>(piece.scales + own * piece.scales_stride + 4 * group));
    header[4 * STRIP + column] = piece.zeros[own * piece.zeros_stride + group] ^ FLIP;
  }

  INLINE Int8Codes(const uint8_t* header) {
    UNROLL for (int side = 0; side < 2; side++) {
      scales[side] = load<Floats>(header + 4 * side * LANES);
      zeros[side] = to_floats((Ints)widen(header + 4 * STRIP + side * LANES)) * 0x1p-24f;
    }
  }

  INLINE Floats values(Shorts codes, int index, int side) const {
    const Shorts bytes = index ? (Shorts)((Vector<uint16_t, STRIP>)codes >> 8) : codes & 0xFF;
    return floats_of_halves(bytes, side) - zeros[side];
  }
};

struct Fp4Codes {
  static constexpr int BITS = 4, CHANNEL_BYTES = 4, HEADER_BYTES = 1;
  static constexpr uint8_t FLIP = 0;

  Floats scales[2];

  static void put_header(const Repack& piece, int64_t own, int64_t group, uint8_t* header, int64_t column) {
    header[column] = piece.scales[own * piece.scales_stride + group];
  }

  INLINE Fp4Codes(const uint8_t* header) {
    const Shorts halves = __builtin_convertvector(load<Vector<uint8_t, STRIP> >(header), Shorts) << 7;
    UNROLL for (int side = 0; side < 2; side++) scales[side] = floats_of_halves(halves, side);
  }

  INLINE Floats values(Shorts codes, int index, int side) const {
    return floats_of_halves(codes << (12 - 4 * index) >> 3 & int16_t(0x8E00), side);
  }
};

template <class Codes>
struct Scaled {
  static constexpr int MAX_TOKENS = REGISTERS / 4;
  static constexpr int PER_SHORT = 16 / Codes::BITS;
  static constexpr int RUN = 16;  // inputs that are summed before they are scaled: the smallest group

  static int64_t group_bytes(const Matrix& matrix) {
    return STRIP * (Codes::HEADER_BYTES + matrix.group * Codes::BITS / 8);
  }

  static void repack(const Repack& piece, int64_t from, int64_t to) {
    const int64_t row_bytes = piece.matrix.inputs * Codes::BITS / 8;
    const int64_t step = piece.matrix.group * Codes::BITS / 8;
    for (int64_t own = from; own < to; own++) {
      auto [header, column] = piece.target_of(own);
      if (Codes::CHANNEL_BYTES)
        store(header + 4 * column, load<float>(piece.zeros + own * piece.zeros_stride));
      header += STRIP * Codes::CHANNEL_BYTES;
      for (int64_t group = 0; group * step < row_bytes; group++, header += group_bytes(piece.matrix)) {
        Codes::put_header(piece, own, group, header, column);
        const uint8_t* row = piece.values + own * piece.stride + group * step;
        uint8_t* codes = header + STRIP * Codes::HEADER_BYTES + 2 * column;
        for (int64_t at = 0, stop = min(step, row_bytes - group * step); at < stop; at += 2) {
          const uint16_t pair = at + 1 < stop ? load<uint16_t>(row + at) : row[at];
          store<uint16_t>(codes + at * STRIP, pair ^ Codes::FLIP * 0x101);
        }
      }
    }
  }

  static int64_t padded_inputs(const Matrix& matrix) {
    return ceil_div(matrix.inputs, matrix.group) * matrix.group;
  }

  // With a line to spare, so that the rows of a tile do not all fall into one set of the cache.
  static int64_t input_bytes(const Matrix& matrix) { return padded_inputs(matrix) * sizeof(float) + 64; }

  static void prepare(const Matrix& matrix, Input input, uint8_t* out) {
    input.copy(0, matrix.inputs, (float*)out);
    memset((float*)out + matrix.inputs, 0, (padded_inputs(matrix) - matrix.inputs) * sizeof(float));
  }

  template <int TOKENS>
  static void tile(const Matrix& matrix, Tile tile) {
    const uint8_t* weights = tile.strip + STRIP * Codes::CHANNEL_BYTES;
    Floats sums[TOKENS][2] = {};
    for (int64_t input = 0, inputs = matrix.inputs; input < inputs;) {
      const Codes group(weights);
      weights += STRIP * Codes::HEADER_BYTES;
      tile.prefetch.address += tile.prefetch.pace * STRIP * Codes::HEADER_BYTES / 64;
      for (int64_t stop = input + matrix.group; input < stop; input += RUN) {
        Floats run[TOKENS][2] = {};
        tile.prefetch.advance<RUN / PER_SHORT * sizeof(Shorts)>();
        UNROLL for (int at = 0; at < RUN; at++) {
          const Shorts codes = load<Shorts>(weights + at / PER_SHORT * sizeof(Shorts));
          Floats values[2];
          UNROLL for (int side = 0; side < 2; side++) {
            values[side] = group.values(codes, at % PER_SHORT, side);
          }
          EACH_SUM(token, side) {
            const float x = ((const float*)(tile.inputs + token * tile.stride))[input + at];
            run[token][side] = fma(values[side], splat(x), run[token][side]);
          }
        }
        weights += RUN / PER_SHORT * sizeof(Shorts);
        EACH_SUM(token, side) {
          sums[token][side] = fma(run[token][side], group.scales[side], sums[token][side]);
        }
      }
    }
    if (Codes::CHANNEL_BYTES)
      EACH_SUM(token, side) sums[token][side] *= load<Floats>(tile.strip + 4 * side * LANES);
    put_sums(sums, tile);
  }

  static void dequantize(const Matrix& matrix, const uint8_t* strip, int64_t column, float* out) {
    const float channel = Codes::CHANNEL_BYTES ? load<float>(strip + 4 * column) : 1;
    const int side = column / LANES, lane = column % LANES;
    strip += STRIP * Codes::CHANNEL_BYTES;
    for (int64_t first = 0; first < matrix.inputs; first += matrix.group, strip += group_bytes(matrix)) {
      const Codes group(strip);
      const uint8_t* steps = strip + STRIP * Codes::HEADER_BYTES;
      for (int64_t at = 0; at < min(matrix.group, matrix.inputs - first); at++) {
        const Shorts codes = load<Shorts>(steps + at / PER_SHORT * sizeof(Shorts));
        out[first + at] = (group.values(codes, at % PER_SHORT, side) * group.scales[side])[lane] * channel;
      }
    }
  }
};

EXPORT_FORMAT(fp8, Scaled<Fp8Codes>)
EXPORT_FORMAT(int8, Scaled<Int8Codes>)
EXPORT_FORMAT(fp4, Scaled<Fp4Codes>)
