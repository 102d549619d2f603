// Who runs when. Blocks run one after another. Within a block, each warp in turn runs all the way to the
// next barrier, which is as far ahead of the others as a card could let it get. Within a warp, the lanes
// that are furthest behind run first, and paths merge where they meet.
#pragma once
#include <numeric>

#include <algorithm>

#include "memory_access.h"
#include "warp.h"
#include "wgmma.h"

// A thread that spins on a flag would spin for ever, since whoever is to set it is not running.
constexpr u32 MAX_LOOP_TURNS = 1 << 22;
constexpr u32 NOWHERE = ~0u;

inline void park(Warp& warp, Path path) {
  if (!path.lanes) return;
  auto twin = std::ranges::find(warp.parked, path.pc, &Path::pc);
  if (twin == warp.parked.end()) warp.parked.push_back(path);
  else *twin = {path.pc, twin->lanes | path.lanes};
}

// Parks the running lanes and picks those to run next. Returns the pc at which they would meet others.
inline u32 switch_path(Warp& warp) {
  park(warp, warp.path);
  auto& parked = warp.parked;
  auto next =
      std::ranges::min_element(parked, {}, [](const Path& path) { return path.is_waiting ? NOWHERE : path.pc; });
  warp.path = *next;
  parked.erase(next);
  if (warp.path.is_waiting)
    throw Fault{"deadlock: lanes of one warp wait for each other at different instructions",
                first_lane(warp.path.lanes), warp.block->launch.code[parked.front().pc].line};
  u32 meeting = NOWHERE;
  for (const Path& path : parked)
    if (path.pc > warp.path.pc) meeting = std::min(meeting, path.pc);
  return meeting;
}

// The lanes that must be here before a collective can run. Nothing waits for a lane that has exited.
inline Mask awaited_lanes(Warp& warp, const Instruction& in, Mask lanes) {
  if (in.flow == Flow::WholeWarp && warp.alive != ALL_LANES)
    throw Fault{text("the instruction needs all 32 lanes, but only %#x are alive", warp.alive), first_lane(lanes)};
  if (in.flow != Flow::Members) return warp.alive;
  const Mask* members = warp.words<Mask>(in.members);
  Mask awaited = 0, included = 0;
  for (int lane = 0; lane < LANES; ++lane) {
    awaited |= members[lane] & -Mask((lanes & LANE_BIT[lane]) != 0);
    included |= members[lane] & LANE_BIT[lane];
  }
  if (lanes & ~included) throw Fault{"the thread is not in its own member mask", first_lane(lanes & ~included)};
  return awaited & warp.alive;
}

// Runs a warp until it has exited, or until all its live lanes stand at one barrier.
inline void run_warp(Warp& warp) {
  Instruction* code = warp.block->launch.code;
  Path& path = warp.path;
  u32 meeting = NOWHERE;  // the pc at which to choose a path again; 0 means at once
  while (warp.alive) {
    if (path.pc >= meeting) meeting = switch_path(warp);
    Instruction& in = code[path.pc];
    Mask lanes = path.lanes & (warp.predicate(in.guard) ^ in.negate);

    if (in.flow == Flow::Plain) [[likely]] {
      if (lanes) in.run(warp, in, lanes);
      ++path.pc;
    } else if (!lanes) {
      ++path.pc;
    } else if (in.flow == Flow::Branch) {
      if (in.operand[0] <= path.pc && ++warp.loop_turns > MAX_LOOP_TURNS)
        throw Fault{text("deadlock: the warp is still looping after %u turns", MAX_LOOP_TURNS), first_lane(lanes)};
      park(warp, {path.pc + 1, path.lanes & ~lanes});
      path = {in.operand[0], lanes};
      if (!warp.parked.empty()) meeting = 0;
    } else if (in.flow == Flow::Exit) {
      warp.alive &= ~lanes;
      path = {path.pc + 1, path.lanes & ~lanes};
      for (Path& other : warp.parked) other.is_waiting = false;
      meeting = 0;
    } else if (awaited_lanes(warp, in, lanes) & ~lanes) {  // lowering leaves no guard on a collective
      path.is_waiting = true;
      meeting = 0;
      continue;
    } else if (in.flow == Flow::Barrier || in.flow == Flow::UnalignedBarrier) {
      ++in.executed;
      return;
    } else {
      in.run(warp, in, lanes);
      ++path.pc;
    }
    ++in.executed;
  }
}

// Runs one launch.
class Scheduler {
 public:
  Scheduler(const Launch& launch, GlobalMemory& global, SharedMemory& shared, std::span<Warp> warps)
      : launch(launch), block{launch, global, shared, warps} {
    for (u32 index = 0; index < warps.size(); ++index) prepare(warps[index], index);
  }

  void run_grid() {
    u64 blocks = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
    // In reverse, blocks go by long strides from the last, so that those of different tiles interleave.
    u64 stride = blocks * 3 / 8 + 1;
    while (std::gcd(stride, blocks) > 1) ++stride;
    for (u64 turn = 0; turn < blocks; ++turn) {
      u64 index = launch.reverse ? blocks - 1 - turn * stride % blocks : turn;
      for (int axis = 0; axis < 3; index /= launch.grid[axis++]) position[axis] = index % launch.grid[axis];
      run_block();
    }
  }

  void describe(const Fault& fault, Report& report) const {
    std::copy_n(position, 3, report.block);
    report.thread = running->index * LANES + fault.lane;
    report.line = launch.code[running->path.pc - !running->alive].line;  // a warp that has exited is past its exit
    report.other_line = fault.other_line;
  }

 private:
  const Launch& launch;
  Block block;
  u32 position[3] = {};
  Warp* running = nullptr;

  static void broadcast(Warp& warp, int row, u32 value) { std::fill_n(warp.rows[row].lane, LANES, value); }

  void prepare(Warp& warp, u32 index) {
    warp.block = &block;
    warp.index = index;
    if (warp.rows.size() < launch.row_count) warp.rows.resize(launch.row_count);
    memcpy(warp.rows.data(), launch.rows, launch.row_count * sizeof(Row));
    for (int lane = 0; lane < LANES; ++lane) warp.rows[TID].lane[lane] = index * LANES + lane;
    for (int axis = 0; axis < 3; ++axis) broadcast(warp, NCTAID_X + axis, launch.grid[axis]);
    broadcast(warp, NTID, launch.threads);
    broadcast(warp, WARPID, index);
    broadcast(warp, DYNAMIC_SMEM, launch.shared_variables[0].stop - launch.shared_variables[0].start);
  }

  void start(Warp& warp) {
    for (int axis = 0; axis < 3; ++axis) broadcast(warp, CTAID_X + axis, position[axis]);
    warp.alive = ALL_LANES >> (LANES - std::min<u32>(LANES, launch.threads - warp.index * LANES));
    warp.path = {0, warp.alive};
    warp.loop_turns = 0;
    warp.local.assign(LANES * launch.local_bytes, POISON);
    std::ranges::fill(warp.committed_groups, 0);
    warp.products.start_block(launch.row_count);
  }

  void run_block() {
    block.shared.start_block({launch.shared_variables, launch.shared_variable_count});
    for (Warp& warp : block.warps) start(warp);
    while (Warp* first = run_to_barrier()) {
      Instruction& barrier = launch.code[first->path.pc];
      barrier.run(*first, barrier, ALL_LANES);
      block.shared.races.pass_barrier();
      for (Warp& warp : block.warps) warp.path.pc += warp.alive != 0;
    }
    // A copy that nobody waited for must not look like a hazard to the next block.
    for (Warp& warp : block.warps) wait_all(warp, launch.code[0], ALL_LANES);
  }

  bool at_one_barrier(const Warp& one, const Warp& other) const {
    const Instruction &a = launch.code[one.path.pc], &b = launch.code[other.path.pc];
    return &a == &b || (a.flow == Flow::UnalignedBarrier && b.flow == Flow::UnalignedBarrier &&
                        one.immediate(a.operand[0]) == other.immediate(b.operand[0]));
  }

  // Returns a warp that stands at the barrier, or null once all have exited.
  Warp* run_to_barrier() {
    Warp* first = nullptr;
    for (size_t turn = 0, count = block.warps.size(); turn < count; ++turn) {
      running = &block.warps[launch.reverse ? count - 1 - turn : turn];
      run_warp(*running);
      if (!running->alive) continue;
      if (!first) first = running;
      if (!at_one_barrier(*running, *first))
        throw Fault{text("divergent barrier: warp %d waits at another", first->index), first_lane(running->alive),
                    launch.code[first->path.pc].line};
    }
    for (Warp& warp : block.warps) check_warpgroup(*(running = &warp));
    for (Warp& warp : block.warps) warp.products.steps.clear();
    return first;
  }
};
