// The 16-bit float formats and directed rounding, in branch-free code that vectorises on any CPU.
#pragma once

#include <cmath>

#include "warp.h"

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
