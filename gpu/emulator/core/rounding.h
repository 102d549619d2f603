// The 16-bit float formats and directed rounding, in code without branches so that it vectorises.
#pragma once

#include <cmath>

#include "warp.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }

// widen() is exact, and ignores the high half of its word. narrow() rounds to nearest even.
struct F16 {
  static constexpr u32 REBIAS = (127 - 15) << 23, SMALLEST_NORMAL = REBIAS + (1 << 23);

  static float widen(u32 half) {
    u32 exponent = half & 0x7C00, normal = ((half & 0x7FFF) << 13) + REBIAS;
    u32 subnormal = to_word(as_float(normal + (1 << 23)) - as_float(SMALLEST_NORMAL));
    u32 magnitude = exponent == 0 ? subnormal : exponent == 0x7C00 ? normal + REBIAS : normal;
    return as_float(magnitude | (half & 0x8000) << 16);
  }

  static u32 narrow(float value) {
    u32 bits = to_word(value) & 0x7FFFFFFF;
    u32 normal = std::min((bits - REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00u);
    u32 subnormal = to_word(as_float(bits) + 0.5f) - to_word(0.5f);  // 0.5 has the spacing of subnormal halves
    u32 half = (bits < SMALLEST_NORMAL ? subnormal : normal) | (to_word(value) >> 16 & 0x8000);
    return bits > 0x7F800000 ? 0x7FFF : half;
  }
};

struct BF16 {
  static float widen(u32 half) { return as_float(half << 16); }

  static u32 narrow(float value) {
    u32 bits = to_word(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// The 64 halves of a row: lane 0's low half, its high half, lane 1's low half, and so on.
constexpr int HALVES = 2 * LANES;

template <class Format>
void widen_row(const u32* row, float* values) {
  const u16* halves = reinterpret_cast<const u16*>(row);
  for (int i = 0; i < HALVES; ++i) values[i] = Format::widen(halves[i]);
}

template <class Format>
void narrow_row(const float* values, u32* row) {
  u16* halves = reinterpret_cast<u16*>(row);
  for (int i = 0; i < HALVES; ++i) halves[i] = Format::narrow(values[i]);
}

#ifdef __F16C__  // dequantizing is mostly these conversions, and x86 has instructions for them
template <>
inline void widen_row<F16>(const u32* row, float* values) {
  for (int i = 0; i < HALVES; i += 8)
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(row + i / 2))));
}

template <>
inline void narrow_row<F16>(const float* values, u32* row) {
  for (int i = 0; i < HALVES; i += 8) {
    __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(row + i / 2), halves);
  }
}
#endif

// a + b, with the last bit set if anything was lost. Rounding that to a narrower format gives what rounding
// the exact sum would, whereas rounding to nearest twice may not.
template <class T>
T sum_to_odd(T a, T b) {
  T sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  Word<T> is_inexact = std::abs(error) > 0;
  Word<T> is_too_large = is_inexact & (to_word(error) ^ to_word(sum)) >> (8 * sizeof(T) - 1);
  return from_word<T>((to_word(sum) - is_too_large) | is_inexact);
}

enum class Toward { Zero, Down, Up };

template <Toward direction>
float round_to_float(double exact) {
  float nearest = float(exact);
  bool is_away = direction == Toward::Down ? exact < 0 : direction == Toward::Up && exact > 0;
  double excess = std::abs(double(nearest)) - std::abs(exact);
  return as_float(to_word(nearest) + u32(is_away & (excess < 0)) - u32(!is_away & (excess > 0)));
}

// A product of two floats is exact in a double.
template <Toward direction>
float directed_fma(float a, float b, float c) {
  double sign = direction == Toward::Down ? -1 : 1;  // when rounding down, x - x is -0
  return round_to_float<direction>(sign * sum_to_odd(sign * a * b, sign * c));
}

// a * b + c, ready to be narrowed to 16 bits. A product of two bf16 can leave a float's range; one of two fp16 cannot.
template <class Format>
float fma_to_odd(float a, float b, float c) {
  if constexpr (std::is_same_v<Format, F16>) return sum_to_odd(a * b, c);
  double sum = sum_to_odd(double(a) * b, double(c));
  float truncated = round_to_float<Toward::Zero>(sum);
  return as_float(to_word(truncated) | u32(truncated != sum));
}
