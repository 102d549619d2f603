// The race detector for shared memory.
//
// Two accesses to a byte race unless both are reads, both are atomics, or they are ordered. They are
// ordered only if one thread makes both, or if a barrier or a __syncwarp of both threads lies between them.
// The result does not depend on the order in which the warps happen to run.
//
// A clock ticks at every synchronisation, and each byte remembers who last read and wrote it, and when.
// The start of a block counts as a barrier, so that history goes stale and never needs to be cleared.
//
// wgmma reads its tiles from its start until the warp's wait. It sees a write only after a barrier and a proxy
// fence: the writer's before the barrier, or the reading warp's after it. A cp.async counts as written at its wait.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "lanes.h"

constexpr u32 MAX_SHARED_BYTES = 228 << 10;

// What the __syncwarps of one warp have ordered.
class WarpOrder {
 public:
  void synchronise(Mask lanes, bool is_whole_warp, u32 now) {
    any_sync = now;
    if (is_whole_warp) {
      whole_sync = now;
      return;
    }
    u32 joined[LANES] = {};
    for_lanes(lanes, [&](int lane) {
      for (int other = 0; other < LANES; ++other) joined[other] = std::max(joined[other], seen[lane][other]);
      joined[lane] = now;
    });
    for_lanes(lanes, [&](int lane) { std::copy_n(joined, LANES, seen[lane]); });
  }

  // The lanes whose accesses at `time` come before whatever `lane` does now.
  Mask ordered_before(int lane, u32 time) const {
    if (time < whole_sync) return ALL_LANES;
    Mask lanes = 1u << lane;
    if (time < any_sync) [[unlikely]]
      for (int other = 0; other < LANES; ++other) lanes |= time < seen[lane][other] ? LANE_BIT[other] : 0;
    return lanes;
  }

 private:
  u32 whole_sync = 0, any_sync = 0;
  u32 seen[LANES][LANES] = {};  // vector clocks, for syncs of part of the warp
};

// One instruction of one warp, as the detector sees it.
struct Accessor {
  const WarpOrder& order;
  u8 warp;
  u32 line;
};

class RaceDetector {
 public:
  u32 tick() { return ++now; }
  void start_block() { block_start = last_barrier = tick(); }
  bool is_worn_out() const { return now > IN_FLIGHT / 2; }

  void pass_barrier() {
    if (last_fence > last_barrier) std::ranges::copy(fences, fences_before_barrier);
    last_barrier = tick();
  }

  void fence_proxy(u32 warp, Mask lanes) {
    last_fence = tick();
    for_lanes(lanes, [&](int lane) { fences[warp * LANES + lane] = now; });
    if (lanes == ALL_LANES) barrier_before_fence[warp] = last_barrier;
  }

  // Check and record an aligned access of 1, 2, 4, 8 or 16 bytes.
  template <Access access>
  void touch(Accessor who, int lane, u32 offset, u32 bytes) {
    u32 chunk = offset / CHUNK;
    if (access != Access::Read && tile_readers[chunk].count) [[unlikely]]
      throw Fault{text("shared-memory race: %s of byte %u, which a wgmma reads until its wait", name_of(access),
                       offset),
                  lane, tile_readers[chunk].line};
    if (CHUNK >> splits[chunk] > bytes) [[unlikely]]
      split(chunk, bytes);
    for_cells(offset, bytes, [&](Cell& cell) { visit<access>(cell, who, lane, offset); });
    if (bytes == CHUNK && access != Access::Read) splits[chunk] = 0;  // the parts are alike again
  }

  // The thread has waited for its cp.async, which from here on is an ordinary write made just now.
  void land(u32 offset, u32 bytes) {
    for_cells(offset, bytes, [&](Cell& cell) { cell.write.time = now; });
  }

  void start_tile_read(Accessor who, u32 offset) {
    for_cells(offset, CHUNK, [&](Cell& cell) {
      require_visible(cell.write, who, offset);
      require_visible(cell.atomics, who, offset);
    });
    tile_readers[offset / CHUNK] = {tile_readers[offset / CHUNK].count + 1, who.line};
  }

  // The warp has waited for its wgmma, which from here on is an ordinary read made just now by its first lane.
  void end_tile_read(Accessor who, u32 offset) {
    --tile_readers[offset / CHUNK].count;
    touch<Access::Read>(who, 0, offset, CHUNK);
  }

 private:
  static constexpr u32 CHUNK_SHIFT = 4, CHUNK = 1 << CHUNK_SHIFT, CHUNKS = MAX_SHARED_BYTES / CHUNK + 1;
  static constexpr u32 IN_FLIGHT = ~0u;  // the time of a cp.async that has not been waited for

  // Accesses that are not ordered among themselves: one write, or any number of reads or of atomics.
  struct Touch {
    u32 time;  // of the latest
    Mask lanes;
    u32 line;
    u8 warp;
    bool has_other_warps;
    Access access;
  };
  struct Cell {
    Touch write, reads, atomics;
  };

  // Most accesses move 16 bytes, so a chunk of 16 has a single cell until a narrower access splits it.
  u8 splits[CHUNKS] = {};  // a chunk has 2^splits cells
  std::unique_ptr<Cell[], decltype(&free)> cells{static_cast<Cell*>(calloc(CHUNKS * CHUNK, sizeof(Cell))), free};
  u32 now = 0, block_start = 0, last_barrier = 0, last_fence = 0;

  struct {
    u32 count, line;
  } tile_readers[CHUNKS] = {};
  u32 fences[MAX_WARPS * LANES] = {}, fences_before_barrier[MAX_WARPS * LANES] = {};  // each thread's latest
  u32 barrier_before_fence[MAX_WARPS] = {};

  Cell& cell(u32 chunk, u32 part) { return cells[part * CHUNKS + chunk]; }

  template <class Visit>
  void for_cells(u32 offset, u32 bytes, Visit visit) {
    u32 chunk = offset / CHUNK, shift = CHUNK_SHIFT - splits[chunk], part = offset % CHUNK >> shift;
    if (bytes >> shift == 1) [[likely]]
      return visit(cell(chunk, part));
    for (u32 stop = part + (bytes >> shift); part < stop; ++part) visit(cell(chunk, part));
  }

  [[gnu::noinline]] void split(u32 chunk, u32 bytes) {
    int wanted = CHUNK_SHIFT - std::countr_zero(bytes);
    for (u32 part = (1u << wanted) - 1; part > 0; --part)
      cell(chunk, part) = cell(chunk, part >> (wanted - splits[chunk]));
    splits[chunk] = wanted;
  }

  template <Access access>
  void visit(Cell& cell, Accessor who, int lane, u32 offset) {
    auto require_order = [&](const Touch& past) {
      if (!is_ordered(past, who, lane)) [[unlikely]]
        refuse(past, access, who, lane, offset);
    };
    require_order(cell.write);
    if (access != Access::Read) require_order(cell.reads);
    if (access != Access::Atomic) require_order(cell.atomics);

    Touch touch{access == Access::AsyncCopy ? IN_FLIGHT : now, 1u << lane, who.line, who.warp, false, access};
    if (access == Access::Read) return join(cell.reads, touch, who, lane);
    if (access == Access::Atomic) return join(cell.atomics, touch, who, lane);
    cell.write = touch;
    cell.reads.time = cell.atomics.time = 0;  // whatever follows the write also follows those
  }

  bool is_ordered(const Touch& past, Accessor who, int lane) const {
    if (past.time < last_barrier) return true;
    if (past.time == IN_FLIGHT || past.warp != who.warp || past.has_other_warps) return false;
    return !(past.lanes & ~who.order.ordered_before(lane, past.time));
  }

  void require_visible(const Touch& past, Accessor who, u32 offset) const {
    if (past.time < block_start || past.time < barrier_before_fence[who.warp]) return;
    const int thread = past.warp * LANES + first_lane(past.lanes);
    if (past.time < fences_before_barrier[thread]) [[likely]]
      return;
    const char* flaw = past.time == IN_FLIGHT      ? "that it has not waited for"
                       : past.time >= last_barrier ? "with no barrier between"
                                                   : "with no proxy fence between";
    throw Fault{text("shared-memory race: wgmma's read of byte %u follows the %s by thread %d %s", offset,
                     name_of(past.access), thread, flaw),
                0, past.line};
  }

  void join(Touch& past, Touch touch, Accessor who, int lane) const {
    if (past.time < last_barrier) {
      past = touch;
    } else if (past.warp != who.warp) {
      past.has_other_warps = true;
    } else {
      past.lanes = (past.lanes & ~who.order.ordered_before(lane, past.time)) | touch.lanes;
      past.time = touch.time;
      past.line = touch.line;
    }
  }

  [[noreturn, gnu::cold, gnu::noinline]]
  static void refuse(const Touch& past, Access access, Accessor who, int lane, u32 offset) {
    bool is_settled = past.warp == who.warp && past.time != IN_FLIGHT;
    Mask rivals = past.lanes & ~(is_settled ? who.order.ordered_before(lane, past.time) : 0);
    std::string rival = rivals ? text("thread %d", past.warp * LANES + first_lane(rivals)) : "another warp";
    const char* flaw = past.time == IN_FLIGHT ? "that it has not waited for" : "with no barrier between";
    throw Fault{text("shared-memory race: %s of byte %u follows the %s by %s %s", name_of(access), offset,
                     name_of(past.access), rival.c_str(), flaw),
                lane, past.line};
  }
};
