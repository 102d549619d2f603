// Integer arithmetic, bit manipulation, predicates and moves.
#pragma once

#include <algorithm>
#include <limits>

#include "rules.h"

template <class T>
constexpr u32 BITS = 8 * sizeof(T);

template <class T, class For16, class For32, class For64>
using BySize = std::conditional_t<sizeof(T) == 2, For16, std::conditional_t<sizeof(T) == 4, For32, For64>>;

// The type of a full product.
template <class T>
using Wide = std::conditional_t<std::is_signed_v<T>, BySize<T, s32, s64, __int128>, BySize<T, u32, u64, __uint128_t>>;

template <class U>
U low_bits(u32 count) {
  return count >= BITS<U> ? U(~U(0)) : U((U(1) << count) - 1);
}

// PTX clamps a shift, where C++ leaves it undefined.
template <class U>
U shift_left(U a, u32 count) {
  return count >= BITS<U> ? U(0) : U(a << count);
}

template <class T>
T shift_right(T a, u32 count) {
  if constexpr (std::is_signed_v<T>) return a >> std::min(count, BITS<T> - 1);
  else return count >= BITS<T> ? T(0) : T(a >> count);
}

// Dividing by zero gives an unspecified value on a card, and must not trap here. Nor must INT_MIN / -1.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? T(0 - a) : T(a / b);
}

template <class T>
T extract_field(T a, u32 start, u32 length) {
  using U = std::make_unsigned_t<T>;
  start &= 0xFF, length &= 0xFF;
  U mask = low_bits<U>(length), field = U(shift_right(a, start)) & mask;
  bool is_negative = std::is_signed_v<T> && length > 0 && shift_right(a, start + length - 1) & 1;
  return is_negative ? field | ~mask : field;
}

template <class U>
U insert_field(U field, U base, u32 start, u32 length) {
  U mask = shift_left(low_bits<U>(length & 0xFF), start & 0xFF);
  return (base & ~mask) | (shift_left(field, start & 0xFF) & mask);
}

template <class U>
U reverse_bits(U a) {
  U reversed = 0;
  for (u32 bit = 0; bit < BITS<U>; ++bit) reversed |= (a >> bit & 1) << (BITS<U> - 1 - bit);
  return reversed;
}

// Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead.
inline u32 permute_bytes(u32 a, u32 b, u32 selector) {
  auto pick = [&](u32 nibble) {
    u32 byte = (nibble & 4 ? b : a) >> 8 * (nibble & 3) & 0xFF;
    return nibble & 8 ? (byte >> 7) * 0xFF : byte;
  };
  return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
}

// Bit 4a + 2b + c of the table is the result for bits a, b and c.
inline u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  auto choose = [](u32 bits, u32 ones, u32 zeros) { return zeros ^ (bits & (ones ^ zeros)); };
  auto by_c = [&](int row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

inline u32 funnel_left(u32 low, u32 high, u32 count) { return shift_left(high, count) | shift_right(low, 32 - count); }
inline u32 funnel_right(u32 low, u32 high, u32 count) { return funnel_left(low, high, 32 - count); }

template <class Whole, class Part>
void unpack(Warp& warp, Instruction& in, Mask lanes) {
  constexpr int PARTS = sizeof(Whole) / sizeof(Part);
  u32 parts[PARTS][LANES];
  for (int part = 0; part < PARTS; ++part)
    for (int lane = 0; lane < LANES; ++lane)
      parts[part][lane] = Part(warp.read<Whole>(in.operand[PARTS], lane) >> part * BITS<Part>);
  for (int part = 0; part < PARTS; ++part) warp.write(in.operand[part], parts[part], lanes);
}

// Operations that are the same for signed and unsigned values.
template <class U>
void add_sign_free_rules(Rules& rules, const char* bits) {
  using S = std::make_signed_t<U>;
  rules.lanewise("mov.[bsuf]#", bits, [](U a) { return a; });
  rules.lanewise("selp.[bsuf]#", bits, [](U a, U b, bool p) { return p ? a : b; });
  rules.lanewise("add.[su]#", bits, [](U a, U b) { return U(a + b); });
  rules.lanewise("sub.[su]#", bits, [](U a, U b) { return U(a - b); });
  rules.lanewise("mul.lo.[su]#", bits, [](U a, U b) { return U(a * b); });
  rules.lanewise("mad.lo.[su]#", bits, [](U a, U b, U c) { return U(a * b + c); });
  rules.lanewise("neg.s#", bits, [](U a) { return U(0 - a); });
  rules.lanewise("abs.s#", bits, [](U a) { return S(a) < 0 ? U(0 - a) : a; });
  rules.lanewise("and.b#", bits, [](U a, U b) { return U(a & b); });
  rules.lanewise("or.b#", bits, [](U a, U b) { return U(a | b); });
  rules.lanewise("xor.b#", bits, [](U a, U b) { return U(a ^ b); });
  rules.lanewise("not.b#", bits, [](U a) { return U(~a); });
  rules.lanewise("shl.b#", bits, [](U a, u32 count) { return shift_left(a, count); });
  rules.lanewise("setp.eq.[bsu]#", bits, [](U a, U b) { return a == b; });
  rules.lanewise("setp.ne.[bsu]#", bits, [](U a, U b) { return a != b; });
  if constexpr (sizeof(U) >= 4) {
    rules.lanewise("popc.b#", bits, [](U a) { return u32(std::popcount(a)); });
    rules.lanewise("clz.b#", bits, [](U a) { return u32(std::countl_zero(a)); });
    rules.lanewise("bfind.u#", bits, [](U a) { return u32(std::bit_width(a) - 1); });
    rules.lanewise("bfind.shiftamt.u#", bits, [](U a) { return a ? u32(std::countl_zero(a)) : ~0u; });
    rules.lanewise("brev.b#", bits, [](U a) { return reverse_bits(a); });
    rules.lanewise("bfi.b#", bits, [](U a, U b, u32 start, u32 length) { return insert_field(a, b, start, length); });
  }
}

template <class T>
void add_sign_aware_rules(Rules& rules, const char* type) {
  rules.lanewise("shr.#", type, [](T a, u32 count) { return shift_right(a, count); });
  rules.lanewise("mul.hi.#", type, [](T a, T b) { return T(Wide<T>(a) * b >> BITS<T>); });
  rules.lanewise("mad.hi.#", type, [](T a, T b, T c) { return T((Wide<T>(a) * b >> BITS<T>)+c); });
  rules.lanewise("div.#", type, [](T a, T b) { return quotient(a, b); });
  rules.lanewise("rem.#", type, [](T a, T b) { return T(a - quotient(a, b) * b); });
  rules.lanewise("min.#", type, [](T a, T b) { return a < b ? a : b; });
  rules.lanewise("max.#", type, [](T a, T b) { return a > b ? a : b; });
  rules.lanewise("setp.(lt|lo).#", type, [](T a, T b) { return a < b; });
  rules.lanewise("setp.(le|ls).#", type, [](T a, T b) { return a <= b; });
  rules.lanewise("setp.(gt|hi).#", type, [](T a, T b) { return a > b; });
  rules.lanewise("setp.(ge|hs).#", type, [](T a, T b) { return a >= b; });
  if constexpr (sizeof(T) <= 4) {
    rules.lanewise("mul.wide.#", type, [](T a, T b) { return Wide<T>(a) * b; });
    rules.lanewise("mad.wide.#", type, [](T a, T b, Wide<T> c) { return Wide<T>(a) * b + c; });
  }
  if constexpr (sizeof(T) >= 4)
    rules.lanewise("bfe.#", type, [](T a, u32 start, u32 length) { return extract_field(a, start, length); });
}

// The source's type decides how a value is extended.
template <class T>
void add_integer_conversions(Rules& rules, const char* type) {
  rules.lanewise("cvt.u8.#", type, [](T a) { return u8(a); });
  rules.lanewise("cvt.s8.#", type, [](T a) { return s8(a); });
  rules.lanewise("cvt.u16.#", type, [](T a) { return u16(a); });
  rules.lanewise("cvt.s16.#", type, [](T a) { return s16(a); });
  rules.lanewise("cvt.[su]32.#", type, [](T a) { return u32(a); });
  rules.lanewise("cvt.[su]64.#", type, [](T a) { return u64(a); });
}

inline void add_integer_rules(Rules& rules) {
  add_sign_free_rules<u16>(rules, "16");
  add_sign_free_rules<u32>(rules, "32");
  add_sign_free_rules<u64>(rules, "64");
  add_sign_aware_rules<s16>(rules, "s16");
  add_sign_aware_rules<s32>(rules, "s32");
  add_sign_aware_rules<s64>(rules, "s64");
  add_sign_aware_rules<u16>(rules, "[ub]16");
  add_sign_aware_rules<u32>(rules, "[ub]32");
  add_sign_aware_rules<u64>(rules, "[ub]64");
  add_integer_conversions<s8>(rules, "s8");
  add_integer_conversions<u8>(rules, "u8");
  add_integer_conversions<s16>(rules, "s16");
  add_integer_conversions<u16>(rules, "u16");
  add_integer_conversions<s32>(rules, "s32");
  add_integer_conversions<u32>(rules, "u32");
  add_integer_conversions<u64>(rules, "[su]64");

  rules.lanewise("prmt.b32", [](u32 a, u32 b, u32 selector) { return permute_bytes(a, b, selector); });
  rules.lanewise("lop3.b32", [](u32 a, u32 b, u32 c, u32 table) { return look_up_bits(a, b, c, table); });
  rules.lanewise("shf.l.wrap.b32", [](u32 a, u32 b, u32 n) { return funnel_left(a, b, n & 31); });
  rules.lanewise("shf.r.wrap.b32", [](u32 a, u32 b, u32 n) { return funnel_right(a, b, n & 31); });
  rules.lanewise("shf.l.clamp.b32", [](u32 a, u32 b, u32 n) { return funnel_left(a, b, std::min(n, 32u)); });
  rules.lanewise("shf.r.clamp.b32", [](u32 a, u32 b, u32 n) { return funnel_right(a, b, std::min(n, 32u)); });

  rules.lanewise("mov.pred", [](bool a) { return a; });
  rules.lanewise("not.pred", [](bool a) { return !a; });
  rules.lanewise("and.pred", [](bool a, bool b) { return bool(a & b); });
  rules.lanewise("or.pred", [](bool a, bool b) { return bool(a | b); });
  rules.lanewise("xor.pred", [](bool a, bool b) { return a != b; });

  // Python spells a mov from or to a vector in braces as "pack" or "unpack".
  rules.lanewise("pack.b32", [](u16 low, u16 high) { return low | u32(high) << 16; });
  rules.lanewise("pack.b64", [](u32 low, u32 high) { return low | u64(high) << 32; });
  rules.lanewise("pack.b64", [](u16 a, u16 b, u16 c, u16 d) { return a | u64(b) << 16 | u64(c) << 32 | u64(d) << 48; });
  rules.add("unpack.b32", "RRr", unpack<u32, u16>);
  rules.add("unpack.b64", "RRl", unpack<u64, u32>);
  rules.add("unpack.b64", "RRRRl", unpack<u64, u16>);
}
