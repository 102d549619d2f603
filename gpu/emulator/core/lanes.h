// Lanes, masks of lanes, and the fault that stops a launch.
#pragma once

#include <bit>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

using Mask = u32;  // bit i stands for lane i
constexpr int LANES = 32, MAX_WARPS = 32;
constexpr Mask ALL_LANES = ~0u;
constexpr u8 POISON = 0xFF;  // what nobody has written: NaN in every float format, and -1 as an index

// A table rather than a shift, so that loops that test or build a mask vectorise.
constexpr struct LaneBits {
  Mask bits[LANES] = {};
  constexpr LaneBits() {
    for (int lane = 0; lane < LANES; ++lane) bits[lane] = 1u << lane;
  }
  constexpr Mask operator[](int lane) const { return bits[lane]; }
} LANE_BIT;

inline int first_lane(Mask lanes) { return std::countr_zero(lanes); }

template <class Visit>
[[gnu::always_inline]] inline void for_lanes(Mask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(first_lane(lanes));
}

// Asks all 32 lanes, idle or not.
template <class Test>
[[gnu::always_inline]] inline Mask lanes_where(Test test) {
  Mask lanes = 0;
  for (int lane = 0; lane < LANES; ++lane) lanes |= LANE_BIT[lane] & -Mask(test(lane));
  return lanes;
}

struct Fault {
  std::string what;
  int lane = 0;
  u32 other_line = 0;  // the second party to a race or a deadlock
};

[[gnu::format(printf, 1, 2), gnu::cold]] inline std::string text(const char* format, ...) {
  char buffer[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

enum class Access : u16 { Read, Write, Atomic, AsyncCopy };

inline const char* name_of(Access access) {
  constexpr const char* names[] = {"read", "write", "atomic", "cp.async"};
  return names[int(access)];
}
