// Floating-point arithmetic and conversions. An `.approx` function gives the host's result.
#pragma once

#include <cmath>
#include <limits>

#include "rounding.h"
#include "rules.h"

template <class T>
T flush_subnormal(T value) {
  if constexpr (!std::is_same_v<T, float>) return value;
  else return as_float(to_word(value) & (to_word(value) & 0x7F800000 ? ~0u : 0x80000000));
}

template <class Function, class Call = decltype(&Function::operator())>
struct Flushing;

template <class Function, class Result, class... Sources>
struct Flushing<Function, Result (Function::*)(Sources...) const> {
  Result operator()(Sources... sources) const { return flush_subnormal(Function()(flush_subnormal(sources)...)); }
};

// Adds a rule twice: with nothing in place of the "#", and with ".ftz".
template <class Function>
void with_ftz(Rules& rules, const string& pattern, Function function) {
  rules.lanewise(pattern.c_str(), "", function);
  rules.lanewise(pattern.c_str(), ".ftz", Flushing<Function>());
}

// These ignore a NaN operand, and put -0 below +0.
inline float minimum(float a, float b) {
  return a == b ? as_float(to_word(a) | to_word(b)) : (a < b) | (b != b) ? a : b;
}
inline float maximum(float a, float b) { return -minimum(-a, -b); }

inline float saturate(float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; }

template <class T>
T clamp_to_integer(float whole) {
  constexpr T lowest = std::numeric_limits<T>::min(), highest = std::numeric_limits<T>::max();
  if (whole != whole) return sizeof(T) == 8 ? T(u64{1} << 63) : T(0);
  return whole <= float(lowest) ? lowest : whole >= float(highest) ? highest : T(whole);
}

template <Toward direction>
void add_directed_rules(Rules& rules, const string& mode) {
  with_ftz(rules, "add" + mode + "#.f32", [](float a, float b) { return directed_fma<direction>(a, 1, b); });
  with_ftz(rules, "sub" + mode + "#.f32", [](float a, float b) { return directed_fma<direction>(a, 1, -b); });
  with_ftz(rules, "mul" + mode + "#.f32", [](float a, float b) { return round_to_float<direction>(double(a) * b); });
  with_ftz(rules, "fma" + mode + "#.f32", [](float a, float b, float c) { return directed_fma<direction>(a, b, c); });
  rules.lanewise("cvt#.f32.s32", mode.c_str(), [](s32 a) { return round_to_float<direction>(a); });
  rules.lanewise("cvt#.f32.u32", mode.c_str(), [](u32 a) { return round_to_float<direction>(a); });
}

template <class Round>
void add_whole_number_rules(Rules& rules, const string& cvt, Round round) {
  with_ftz(rules, cvt + "#.f32.f32", round);
  with_ftz(rules, cvt + "#.s32.f32", [](float a) { return clamp_to_integer<s32>(Round()(a)); });
  with_ftz(rules, cvt + "#.u32.f32", [](float a) { return clamp_to_integer<u32>(Round()(a)); });
  with_ftz(rules, cvt + "#.s64.f32", [](float a) { return clamp_to_integer<s64>(Round()(a)); });
  with_ftz(rules, cvt + "#.u64.f32", [](float a) { return clamp_to_integer<u64>(Round()(a)); });
}

inline void add_comparisons(Rules& rules) {
  with_ftz(rules, "setp.eq#.f32", [](float a, float b) { return a == b; });
  with_ftz(rules, "setp.ne#.f32", [](float a, float b) { return bool((a < b) | (a > b)); });
  with_ftz(rules, "setp.lt#.f32", [](float a, float b) { return a < b; });
  with_ftz(rules, "setp.le#.f32", [](float a, float b) { return a <= b; });
  with_ftz(rules, "setp.gt#.f32", [](float a, float b) { return a > b; });
  with_ftz(rules, "setp.ge#.f32", [](float a, float b) { return a >= b; });
  with_ftz(rules, "setp.equ#.f32", [](float a, float b) { return !((a < b) | (a > b)); });
  with_ftz(rules, "setp.neu#.f32", [](float a, float b) { return a != b; });
  with_ftz(rules, "setp.ltu#.f32", [](float a, float b) { return !(a >= b); });
  with_ftz(rules, "setp.leu#.f32", [](float a, float b) { return !(a > b); });
  with_ftz(rules, "setp.gtu#.f32", [](float a, float b) { return !(a <= b); });
  with_ftz(rules, "setp.geu#.f32", [](float a, float b) { return !(a < b); });
  rules.lanewise("setp.num(.ftz)?.f32", [](float a, float b) { return !std::isunordered(a, b); });
  rules.lanewise("setp.nan(.ftz)?.f32", [](float a, float b) { return std::isunordered(a, b); });
}

// A 16-bit operation is a float one, narrowed. It does both halves even if the register has only a low one.
template <class Format, class Function, int SOURCES>
[[gnu::flatten]] void on_halves(Warp& warp, Instruction& in, Mask lanes) {
  alignas(32) float x[SOURCES][HALVES], results[HALVES];
  for (int source = 0; source < SOURCES; ++source)
    widen_row<Format>(warp.words<u32>(in.operand[1 + source]), x[source]);
  for (int i = 0; i < HALVES; ++i) {
    if constexpr (SOURCES == 2) results[i] = Function()(x[0][i], x[1][i]);
    else results[i] = Function()(x[0][i], x[1][i], x[2][i]);
  }
  alignas(32) u32 row[LANES];
  narrow_row<Format>(results, row);
  warp.write(in.operand[0], row, lanes);
}

template <class Format>
void add_half_rules(Rules& rules, const char* type) {
  auto binary = [&]<class F>(const char* pattern, F) {
    rules.add_typed(pattern, type, "Rrr", on_halves<Format, F, 2>);
  };
  // A float has over twice the digits, so for a lone sum or product the second rounding is harmless.
  binary("add(.rn)?.#(x2)?", [](float a, float b) { return a + b; });
  binary("sub(.rn)?.#(x2)?", [](float a, float b) { return a - b; });
  binary("mul(.rn)?.#(x2)?", [](float a, float b) { return a * b; });
  binary("min.#(x2)?", [](float a, float b) { return minimum(a, b); });
  binary("max.#(x2)?", [](float a, float b) { return maximum(a, b); });
  auto fma = [](float a, float b, float c) { return fma_to_odd<Format>(a, b, c); };
  rules.add_typed("fma.rn.#(x2)?", type, "Rrrr", on_halves<Format, decltype(fma), 3>);
  rules.lanewise("neg.#(x2)?", type, [](u32 a) { return a ^ 0x80008000; });
  rules.lanewise("abs.#(x2)?", type, [](u32 a) { return a & 0x7FFF7FFF; });
  rules.lanewise("cvt.f32.#", type, [](u32 a) { return Format::widen(a); });
  rules.lanewise("cvt.rn.#.f32", type, [](float a) { return Format::narrow(a); });
  rules.lanewise("cvt.rn.#x2.f32", type,
                 [](float high, float low) { return Format::narrow(high) << 16 | Format::narrow(low); });
}

inline void add_float_rules(Rules& rules) {
  with_ftz(rules, "add(.rn)?#.f32", [](float a, float b) { return a + b; });
  with_ftz(rules, "sub(.rn)?#.f32", [](float a, float b) { return a - b; });
  with_ftz(rules, "mul(.rn)?#.f32", [](float a, float b) { return a * b; });
  with_ftz(rules, "fma.rn#.f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  with_ftz(rules, "div.(rn|full|approx)#.f32", [](float a, float b) { return a / b; });
  with_ftz(rules, "rcp.(rn|approx)#.f32", [](float a) { return 1 / a; });
  with_ftz(rules, "sqrt.(rn|approx)#.f32", [](float a) { return std::sqrt(a); });
  with_ftz(rules, "rsqrt.approx#.f32", [](float a) { return 1 / std::sqrt(a); });
  with_ftz(rules, "ex2.approx#.f32", [](float a) { return std::exp2(a); });
  with_ftz(rules, "lg2.approx#.f32", [](float a) { return std::log2(a); });
  with_ftz(rules, "sin.approx#.f32", [](float a) { return std::sin(a); });
  with_ftz(rules, "cos.approx#.f32", [](float a) { return std::cos(a); });
  with_ftz(rules, "neg#.f32", [](float a) { return -a; });
  with_ftz(rules, "abs#.f32", [](float a) { return std::abs(a); });
  with_ftz(rules, "min#.f32", [](float a, float b) { return minimum(a, b); });
  with_ftz(rules, "max#.f32", [](float a, float b) { return maximum(a, b); });
  with_ftz(rules, "cvt#.sat.f32.f32", [](float a) { return saturate(a); });
  rules.lanewise("tanh.approx.f32", [](float a) { return std::tanh(a); });
  rules.lanewise("copysign.f32", [](float sign, float a) { return std::copysign(a, sign); });
  add_comparisons(rules);

  add_directed_rules<Toward::Zero>(rules, ".rz");
  add_directed_rules<Toward::Down>(rules, ".rm");
  add_directed_rules<Toward::Up>(rules, ".rp");
  add_whole_number_rules(rules, "cvt.rni", [](float a) { return std::nearbyint(a); });
  add_whole_number_rules(rules, "cvt.rzi", [](float a) { return std::trunc(a); });
  add_whole_number_rules(rules, "cvt.rmi", [](float a) { return std::floor(a); });
  add_whole_number_rules(rules, "cvt.rpi", [](float a) { return std::ceil(a); });
  rules.lanewise("cvt.rn.f32.s16", [](s16 a) { return float(a); });
  rules.lanewise("cvt.rn.f32.u16", [](u16 a) { return float(a); });
  rules.lanewise("cvt.rn.f32.s32", [](s32 a) { return float(a); });
  rules.lanewise("cvt.rn.f32.u32", [](u32 a) { return float(a); });
  rules.lanewise("cvt.rn.f32.s64", [](s64 a) { return float(a); });
  rules.lanewise("cvt.rn.f32.u64", [](u64 a) { return float(a); });

  add_half_rules<F16>(rules, "f16");
  add_half_rules<BF16>(rules, "bf16");

  // Just the doubles that sinf and cosf use to reduce a large argument.
  rules.lanewise("cvt.rn.f64.s64", [](s64 a) { return double(a); });
  rules.lanewise("mul(.rn)?.f64", [](double a, double b) { return a * b; });
  with_ftz(rules, "cvt.rn#.f32.f64", [](double a) { return float(a); });
}
