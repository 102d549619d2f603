// A block's shared memory. An address is ((variable + 1) << 20) + offset, where the offset counts from the
// start of the block's memory. Banks and alignment are as on a card, yet an overrun of one array into the
// next is seen for what it is.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "program.h"
#include "races.h"

class SharedMemory {
 public:
  static constexpr int VARIABLE_SHIFT = 20;
  RaceDetector races;

  SharedMemory() { memset(bytes, POISON, sizeof bytes); }

  // Poisons only what the last block wrote, so a block that exits at once costs nothing.
  void start_block(std::span<const Extent> block_variables) {
    variables = block_variables;
    memset(bytes, POISON, written_bytes);
    written_bytes = 0;
    races.start_block();
  }

  static u32 offset_of(u32 address) { return address & ((1u << VARIABLE_SHIFT) - 1); }

  // Checks each lane's access of `count` bytes, and says where on the host they are.
  template <Access access>
  [[gnu::flatten]] void touch(Accessor who, const u64* addresses, Mask lanes, u32 count, u8** host) {
    const std::span<const Extent> extents = variables;
    u32 highest = 0;
    for_lanes(lanes, [&](int lane) {
      u32 address = addresses[lane], variable = (address >> VARIABLE_SHIFT) - 1, offset = offset_of(address);
      if (variable >= extents.size() || offset < extents[variable].start || offset + count > extents[variable].stop)
        refuse(access, lane, address, count);
      races.touch<access>(who, lane, offset, count);
      host[lane] = bytes + offset;
      highest = std::max(highest, offset + count);
    });
    if (access != Access::Read) written_bytes = std::max(written_bytes, highest);
  }

  // A descriptor of wgmma has room only for the offset, so its operand must stay in the array where it starts.
  Extent array_at(u32 offset) const {
    for (Extent array : variables)
      if (array.start <= offset && offset < array.stop) return array;
    throw Fault{text("out-of-bounds shared read by wgmma from byte %u, which is in no array", offset)};
  }

  // Sixteen bytes, which are being read until RaceDetector::end_tile_read.
  const u8* start_tile_read(Accessor who, Extent array, u32 offset) {
    if (offset < array.start || offset + 16 > array.stop) [[unlikely]]
      throw Fault{text("out-of-bounds shared read by wgmma at offset %d of an array of %u bytes", offset - array.start,
                       array.stop - array.start)};
    races.start_tile_read(who, offset);
    return bytes + offset;
  }

 private:
  alignas(64) u8 bytes[MAX_SHARED_BYTES];
  u32 written_bytes = 0;
  std::span<const Extent> variables;

  [[noreturn, gnu::cold, gnu::noinline]] void refuse(Access access, int lane, u32 address, u32 count) const {
    u32 nearest = ((address + (1u << (VARIABLE_SHIFT - 1))) >> VARIABLE_SHIFT) - 1;
    std::string what = text("out-of-bounds shared %s of %u bytes", name_of(access), count);
    if (nearest >= variables.size()) throw Fault{what + text(" at %#x, near no array", address), lane};
    auto [start, stop] = variables[nearest];
    s32 offset = address - ((nearest + 1) << VARIABLE_SHIFT) - start;
    const char* kind = nearest == 0 ? "dynamic" : "static";
    throw Fault{what + text(" at offset %d of a %s array of %u bytes", offset, kind, stop - start), lane};
  }
};
