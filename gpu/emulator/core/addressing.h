// From a warp's addresses to bytes on the host. Every access passes through here, to be checked and counted.
#pragma once

#include "traffic.h"
#include "warp.h"

// One address operand of an instruction, for each active lane.
class Addresses {
 public:
  u64 address[LANES];
  u8* host[LANES];

  Addresses(Warp& warp, Instruction& in, int operand = 0) : warp(warp), in(in) {
    auto [row, is_wide, offset] = in.address[operand];
    if (is_wide) {
      for (int lane = 0; lane < LANES; ++lane) address[lane] = warp.read<u64>(row, lane) + offset;
    } else {
      for (int lane = 0; lane < LANES; ++lane) address[lane] = u32(warp.read<u32>(row, lane) + offset);
    }
  }

  // Fills in `host`.
  template <Access access>
  [[gnu::noinline]] void resolve(Space space, Mask lanes, u32 bytes) {
    require_alignment(lanes, bytes, access);
    switch (space) {
      case Space::Global: return in_global(lanes, access, [&](int) { return bytes; });
      case Space::Shared: return in_shared<access>(lanes, bytes);
      case Space::Local: return in_local(lanes, bytes, access);
      case Space::Param: return in_parameters(lanes, bytes);
      case Space::Generic:
        Mask shared = take_window(lanes, SHARED_REGION), local = take_window(lanes, LOCAL_REGION);
        in_shared<access>(shared, bytes);
        in_local(local, bytes, access);
        in_global(lanes & ~shared & ~local, access, [&](int) { return bytes; });
    }
  }

  void require_alignment(Mask lanes, u32 bytes, Access access) const {
    Mask misaligned = lanes & lanes_where([&](int lane) { return (u32(address[lane]) & (bytes - 1)) != 0; });
    if (!misaligned) return;
    int lane = first_lane(misaligned);
    throw Fault{text("misaligned %s of %u bytes at %#" PRIx64, name_of(access), bytes, address[lane]), lane};
  }

  template <class BytesOfLane>
  void in_global(Mask lanes, Access access, BytesOfLane bytes_of) {
    GlobalMemory& global = warp.block->global;
    u64 total = 0;
    for_lanes(lanes, [&](int lane) {
      u64 at = address[lane], bytes = bytes_of(lane);
      host[lane] = global.find(at, bytes, access, lane).at(GlobalMemory::offset_of(at));
      total += bytes;
    });
    u32 sectors = count_sectors(address, lanes);
    if (access != Access::Write) {
      in.traffic.bytes_read += total;
      in.traffic.sectors_read += sectors;
    }
    if (access != Access::Read) {
      in.traffic.bytes_written += total;
      in.traffic.sectors_written += sectors;
    }
  }

 private:
  Warp& warp;
  Instruction& in;

  template <Access access>
  void in_shared(Mask lanes, u32 bytes) {
    warp.block->shared.touch<access>({warp.order, u8(warp.index), in.line}, address, lanes, bytes, host);
    count_wavefronts(address, lanes, bytes, in.traffic);
  }

  void in_local(Mask lanes, u32 bytes, Access access) {
    u32 size = warp.block->launch.local_bytes;
    for_lanes(lanes, [&](int lane) {
      require_within(size, lane, bytes, "local", access);
      host[lane] = &warp.local[lane * size + address[lane]];
    });
  }

  void in_parameters(Mask lanes, u32 bytes) {
    const Launch& launch = warp.block->launch;
    for_lanes(lanes, [&](int lane) {
      require_within(launch.parameter_bytes, lane, bytes, "param", Access::Read);
      host[lane] = const_cast<u8*>(launch.parameters) + address[lane];  // no rule stores to this space
    });
  }

  void require_within(u32 size, int lane, u32 bytes, const char* space, Access access) const {
    if (address[lane] >= size || address[lane] + bytes > size) [[unlikely]]
      throw Fault{text("out-of-bounds %s %s of %u bytes at offset %" PRId64 " of %u bytes", space, name_of(access),
                       bytes, s64(address[lane]), size),
                  lane};
  }

  // The lanes whose generic address lies in or near a window. Their addresses become relative to it.
  Mask take_window(Mask lanes, u64 region) {
    Mask inside = 0;
    for_lanes(lanes, [&](int lane) {
      s64 relative = address[lane] - (region << REGION_SHIFT);
      if (relative != s32(relative)) return;
      address[lane] = relative;
      inside |= 1u << lane;
    });
    return inside;
  }
};
