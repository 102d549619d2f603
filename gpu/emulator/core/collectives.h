// Control flow, and the instructions in which threads meet. The scheduler has gathered the lanes by now.
#pragma once

#include <algorithm>

#include "rules.h"

enum class Shuffle { Up, Down, Butterfly, Index };

// d[|p], a, b, c. Bits 8 to 12 of c mark the bits of a lane's number that name its segment; bits 0 to 4 clamp.
template <Shuffle mode, bool HAS_PREDICATE>
void shuffle(Warp& warp, Instruction& in, Mask lanes) {
  const u32* sources = in.operand + 1 + HAS_PREDICATE;
  const u32 *a = warp.words<u32>(sources[0]), *b = warp.words<u32>(sources[1]), *c = warp.words<u32>(sources[2]);
  const Mask* members = warp.words<Mask>(in.members);
  u32 values[LANES];
  Mask in_range = 0;
  for (int lane = 0; lane < LANES; ++lane) {
    int step = b[lane] & 31, segment = c[lane] >> 8 & 31, limit = (lane & segment) | (c[lane] & 31 & ~segment);
    int from = mode == Shuffle::Up          ? lane - step
               : mode == Shuffle::Down      ? lane + step
               : mode == Shuffle::Butterfly ? lane ^ step
                                            : (lane & segment) | (step & ~segment);
    bool is_in_range = mode == Shuffle::Up ? from >= limit : from <= limit;
    from = is_in_range ? from : lane;
    in_range |= LANE_BIT[lane] & -Mask(is_in_range);
    u32 is_present = (lanes & members[lane]) >> from & 1;
    values[lane] = a[from] | (is_present - 1);  // a lane that takes no part yields poison
  }
  warp.write(in.operand[0], values, lanes);
  if (HAS_PREDICATE) warp.write_predicate(in.operand[1], in_range, lanes);
}

template <class Tally>
void vote(Warp& warp, Instruction& in, Mask lanes) {
  Mask ayes = warp.predicate(in.operand[1]);
  for_lanes(lanes, [&](int lane) {
    Mask voters = lanes & warp.read<Mask>(in.members, lane);
    auto result = Tally()(ayes & voters, voters);
    if constexpr (std::is_same_v<decltype(result), bool>)
      warp.write_predicate(in.operand[0], -Mask(result), 1u << lane);
    else warp.words<u32>(in.operand[0])[lane] = result;
  });
}

template <class T, class Combine>
void reduce(Warp& warp, Instruction& in, Mask lanes) {
  u32 totals[LANES] = {};
  for_lanes(lanes, [&](int lane) {
    T total = warp.read<T>(in.operand[1], lane);
    Mask others = lanes & warp.read<Mask>(in.members, lane) & ~(1u << lane);
    for_lanes(others, [&](int other) { total = Combine()(total, warp.read<T>(in.operand[1], other)); });
    totals[lane] = total;
  });
  warp.write(in.operand[0], totals, lanes);
}

inline void sync_warp(Warp& warp, Instruction& in, Mask lanes) {
  u32 now = warp.block->shared.races.tick();
  for (Mask group; lanes; lanes &= ~group) {  // parts of a warp may be here with different masks
    group = lanes & warp.read<Mask>(in.members, first_lane(lanes));
    warp.order.synchronise(group, group == warp.alive, now);
  }
}

// d, barrier, p. A barrier's handler runs once for the whole block.
template <class Tally>
void reduce_block(Warp& any_warp, Instruction& in, Mask) {
  u32 ayes = 0, voters = 0;
  for (Warp& warp : any_warp.block->warps) {
    ayes += std::popcount(warp.predicate(in.operand[2]) & warp.alive);
    voters += std::popcount(warp.alive);
  }
  auto result = Tally()(ayes, voters);
  for (Warp& warp : any_warp.block->warps) {
    if constexpr (std::is_same_v<decltype(result), bool>) warp.predicate(in.operand[0]) = -Mask(result);
    else std::fill_n(warp.words<u32>(in.operand[0]), LANES, result);
  }
}

template <Shuffle mode>
void add_shuffle(Rules& rules, const string& name) {
  rules.add("shfl.sync." + name + ".b32", "Rrrrm", shuffle<mode, false>, Flow::Members);
  rules.add("shfl.sync." + name + ".b32", "RPrrrm", shuffle<mode, true>, Flow::Members);
}

template <class T, class Combine>
void add_reduction(Rules& rules, const string& operation, Combine) {
  rules.add("redux.sync." + operation, "Rrm", reduce<T, Combine>, Flow::Members);
}

inline void add_collective_rules(Rules& rules) {
  rules.add("bra(.uni)?", "t", do_nothing, Flow::Branch);
  rules.add("ret(.uni)?", "", do_nothing, Flow::Exit);
  rules.add("exit", "", do_nothing, Flow::Exit);
  rules.add("trap", "", [](Warp&, Instruction&, Mask lanes) { throw Fault{"the kernel trapped", first_lane(lanes)}; });
  rules.add("griddepcontrol.(wait|launch_dependents)", "", do_nothing);  // launches never overlap here
  rules.add("activemask.b32", "R", [](Warp& warp, Instruction& in, Mask lanes) {
    for_lanes(lanes, [&](int lane) { warp.words<u32>(in.operand[0])[lane] = lanes; });
  });

  add_shuffle<Shuffle::Up>(rules, "up");
  add_shuffle<Shuffle::Down>(rules, "down");
  add_shuffle<Shuffle::Butterfly>(rules, "bfly");
  add_shuffle<Shuffle::Index>(rules, "idx");

  // These take masks in a vote, and counts at a barrier.
  using Ayes = decltype([](u32 ayes, u32) { return ayes; });
  using Any = decltype([](u32 ayes, u32) { return ayes != 0; });
  using All = decltype([](u32 ayes, u32 voters) { return ayes == voters; });
  using Unanimous = decltype([](u32 ayes, u32 voters) { return ayes == 0 || ayes == voters; });
  rules.add("vote.sync.ballot.b32", "Rpm", vote<Ayes>, Flow::Members);
  rules.add("vote.sync.any.pred", "Ppm", vote<Any>, Flow::Members);
  rules.add("vote.sync.all.pred", "Ppm", vote<All>, Flow::Members);
  rules.add("vote.sync.uni.pred", "Ppm", vote<Unanimous>, Flow::Members);

  add_reduction<u32>(rules, "add.[su]32", [](u32 a, u32 b) { return a + b; });
  add_reduction<u32>(rules, "min.u32", [](u32 a, u32 b) { return std::min(a, b); });
  add_reduction<u32>(rules, "max.u32", [](u32 a, u32 b) { return std::max(a, b); });
  add_reduction<s32>(rules, "min.s32", [](s32 a, s32 b) { return std::min(a, b); });
  add_reduction<s32>(rules, "max.s32", [](s32 a, s32 b) { return std::max(a, b); });

  rules.add("bar.warp.sync", "m", sync_warp, Flow::Members);
  rules.add("barrier(.cta)?.sync", "r", do_nothing, Flow::UnalignedBarrier);
  rules.add("bar(.cta)?.sync|barrier(.cta)?.sync.aligned", "r", do_nothing, Flow::Barrier);
  rules.add("bar(rier)?(.cta)?.red.popc(.aligned)?.u32", "Rrp", reduce_block<Ayes>, Flow::Barrier);
  rules.add("bar(rier)?(.cta)?.red.or(.aligned)?.pred", "Prp", reduce_block<Any>, Flow::Barrier);
  rules.add("bar(rier)?(.cta)?.red.and(.aligned)?.pred", "Prp", reduce_block<All>, Flow::Barrier);
}
