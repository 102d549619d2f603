// Device memory. An address is (region << 40) + offset, and no region is used twice, so neither an overrun
// nor a stale pointer can land in another buffer.
#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <memory>
#include <vector>

#include "lanes.h"

constexpr int REGION_SHIFT = 40;
constexpr u64 SHARED_REGION = 1, LOCAL_REGION = 2;  // the windows of generic addressing; region 0 is null
constexpr u64 FIRST_BUFFER_REGION = 3;

// Fills are lazy, a chunk at a time, so a KV pool costs only the chunks that something touches.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(u64 size) : size(size), bytes(new u8[size]), owed(size / CHUNK + 1, POISON) {}

  u64 size = 0;

  bool is_live() const { return bytes != nullptr; }

  // For an aligned access of one thread, which cannot cross chunks.
  u8* at(u64 offset) {
    if (owed[offset / CHUNK] != SETTLED) [[unlikely]]
      settle(offset / CHUNK);
    return &bytes[offset];
  }

  u8* span(u64 offset, u64 count) {
    for (u64 chunk = offset / CHUNK; chunk * CHUNK < offset + count; ++chunk) at(chunk * CHUNK);
    return &bytes[offset];
  }

  void fill(u64 offset, u8 byte, u64 count) {
    for (u64 stop = offset + count; offset < stop;) {
      u64 step = std::min(stop - offset, CHUNK - offset % CHUNK);
      if (step == CHUNK) owed[offset / CHUNK] = byte;
      else memset(at(offset), byte, step);
      offset += step;
    }
  }

 private:
  static constexpr u64 CHUNK = 1 << 16;
  static constexpr s16 SETTLED = -1;
  std::unique_ptr<u8[]> bytes;
  std::vector<s16> owed;  // for each chunk, the byte that it has yet to be filled with

  [[gnu::noinline]] void settle(u64 chunk) {
    memset(&bytes[chunk * CHUNK], owed[chunk], std::min(CHUNK, size - chunk * CHUNK));
    owed[chunk] = SETTLED;
  }
};

class GlobalMemory {
 public:
  static u64 offset_of(u64 address) { return address & ((u64{1} << REGION_SHIFT) - 1); }

  u64 allocate(u64 size) {
    buffers.emplace_back(size);
    return u64(buffers.size() - 1) << REGION_SHIFT;
  }

  void release(u64 address) { buffers[address >> REGION_SHIFT] = Buffer(); }

  // The buffer that holds all of [address, address + count).
  Buffer& find(u64 address, u64 count, Access access, int lane = 0) {
    u64 region = address >> REGION_SHIFT;
    if (region >= buffers.size() || offset_of(address) + count > buffers[region].size) [[unlikely]]
      refuse(address, count, access, lane);
    return buffers[region];
  }

 private:
  std::vector<Buffer> buffers{FIRST_BUFFER_REGION};

  [[noreturn, gnu::cold]] void refuse(u64 address, u64 count, Access access, int lane) const {
    u64 nearest = (address + (u64{1} << (REGION_SHIFT - 1))) >> REGION_SHIFT;
    u64 base = nearest << REGION_SHIFT;
    std::string what = text("global %s of %" PRIu64 " bytes", name_of(access), count);
    if (nearest < FIRST_BUFFER_REGION || nearest >= buffers.size())
      throw Fault{text("out-of-bounds %s at %#" PRIx64 ", near no allocation", what.c_str(), address), lane};
    if (!buffers[nearest].is_live())
      throw Fault{text("use after release: %s in the allocation at %#" PRIx64, what.c_str(), base), lane};
    throw Fault{text("out-of-bounds %s at offset %" PRId64 " of the %" PRIu64 " bytes allocated at %#" PRIx64,
                     what.c_str(), s64(address - base), buffers[nearest].size, base),
                lane};
  }
};
