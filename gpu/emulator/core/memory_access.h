// Loads, stores, atomics and cp.async.
#pragma once

#include "addressing.h"
#include "rules.h"

template <class T, int COUNT>
void load(Warp& warp, Instruction& in, Mask lanes) {
  Addresses source(warp, in);
  source.resolve<Access::Read>(in.space, lanes, sizeof(T) * COUNT);
  Word<T>* targets[COUNT];
  for (int i = 0; i < COUNT; ++i) targets[i] = warp.words<T>(in.operand[i]);
  for_lanes(lanes, [&](int lane) {
    const T* values = reinterpret_cast<const T*>(source.host[lane]);
    for (int i = 0; i < COUNT; ++i) targets[i][lane] = to_word(values[i]);
  });
}

template <class T, int COUNT>
void store(Warp& warp, Instruction& in, Mask lanes) {
  Addresses target(warp, in);
  target.resolve<Access::Write>(in.space, lanes, sizeof(T) * COUNT);
  const Word<T>* sources[COUNT];
  for (int i = 0; i < COUNT; ++i) sources[i] = warp.words<T>(in.operand[i]);
  for_lanes(lanes, [&](int lane) {
    T* values = reinterpret_cast<T*>(target.host[lane]);
    for (int i = 0; i < COUNT; ++i) values[i] = T(sources[i][lane]);
  });
}

// `atom` has the old value as its first operand. `red` has no such operand.
template <class T, class Update, bool RETURNS_OLD>
void atomic(Warp& warp, Instruction& in, Mask lanes) {
  Addresses target(warp, in);
  target.resolve<Access::Atomic>(in.space, lanes, sizeof(T));
  for_lanes(lanes, [&](int lane) {
    T& value = *reinterpret_cast<T*>(target.host[lane]);
    T old = value, operand = warp.read<T>(in.operand[RETURNS_OLD], lane);
    if constexpr (std::is_invocable_v<Update, T, T>) value = Update()(old, operand);
    else value = Update()(old, operand, warp.read<T>(in.operand[2], lane));
    if (RETURNS_OLD) warp.words<T>(in.operand[0])[lane] = to_word(old);
  });
}

// The bytes move at once. Nothing can see that, since touching them before the wait is a fault.
template <bool HAS_SOURCE_SIZE>
void copy_async(Warp& warp, Instruction& in, Mask lanes) {
  u32 bytes = warp.immediate(in.operand[0]);
  if (bytes != 4 && bytes != 8 && bytes != 16) throw Fault{text("cp.async of %u bytes", bytes), first_lane(lanes)};
  const u32* source_bytes = warp.words<u32>(in.operand[HAS_SOURCE_SIZE]);
  Mask too_long = lanes & lanes_where([&](int lane) { return source_bytes[lane] > bytes; });
  if (too_long) throw Fault{text("cp.async has a source size above %u", bytes), first_lane(too_long)};
  // A lane that only fills with zeros may have any source address.
  Mask reading = lanes & lanes_where([&](int lane) { return source_bytes[lane] > 0; });
  Addresses target(warp, in, 0), source(warp, in, 1);
  source.require_alignment(reading, bytes, Access::Read);
  source.in_global(reading, Access::Read, [&](int lane) { return source_bytes[lane]; });
  target.resolve<Access::AsyncCopy>(Space::Shared, lanes, bytes);
  for_lanes(lanes, [&](int lane) {
    if (source_bytes[lane] == 16) {
      memcpy(target.host[lane], source.host[lane], 16);
    } else {
      memset(target.host[lane], 0, bytes);
      if (source_bytes[lane]) memcpy(target.host[lane], source.host[lane], source_bytes[lane]);
    }
  });
  AsyncCopy& copy = warp.copies.emplace_back();
  copy.lanes = lanes;
  copy.bytes = bytes;
  for (int lane = 0; lane < LANES; ++lane) copy.offset[lane] = SharedMemory::offset_of(target.address[lane]);
  std::ranges::copy(warp.committed_groups, copy.group);
}

inline void commit_group(Warp& warp, Instruction&, Mask lanes) {
  for (int lane = 0; lane < LANES; ++lane) warp.committed_groups[lane] += (lanes & LANE_BIT[lane]) != 0;
}

// Lands each lane's copies, but for its `spared` newest groups and those not yet in a group.
inline void land_copies(Warp& warp, Mask lanes, u32 spared) {
  RaceDetector& races = warp.block->shared.races;
  for (AsyncCopy& copy : warp.copies) {
    Mask due = lanes_where([&](int lane) { return copy.group[lane] + spared < warp.committed_groups[lane]; });
    for_lanes(due & lanes & copy.lanes, [&](int lane) { races.land(copy.offset[lane], copy.bytes); });
    copy.lanes &= ~(due & lanes);
  }
  std::erase_if(warp.copies, [](const AsyncCopy& copy) { return !copy.lanes; });
}

inline void wait_group(Warp& warp, Instruction& in, Mask lanes) {
  land_copies(warp, lanes, warp.immediate(in.operand[0]));
}

inline void wait_all(Warp& warp, Instruction& in, Mask lanes) {
  commit_group(warp, in, lanes);
  land_copies(warp, lanes, 0);
}

// One thread runs at a time and there are no caches, so orderings, scopes and cache hints change nothing.
#define ORDERING ".weak|.volatile|.relaxed|.acquire|.release|.acq_rel|.cta|.gpu|.sys"
#define CACHING ".L[12]::evict_(normal|unchanged|first|last)|.L1::no_allocate|.L2::(cache_hint|64B|128B|256B)"
#define SHARED ".shared(::cta)?"

template <class T, int COUNT>
void add_vector_rules(Rules& rules, const string& vector, const string& type) {
  if constexpr (sizeof(T) * COUNT <= 16) {
    rules.add("ld(.global|" SHARED "|.local|.param(::entry)?|.const|.nc|.ca|.cg|.cs|.lu|.cv|" ORDERING "|" CACHING
              ")*" +
                  vector + type,
              string(COUNT, TARGET<T>) + "a", load<T, COUNT>);
    rules.add("st(.global|" SHARED "|.local|.wb|.cg|.cs|.wt|" ORDERING "|" CACHING ")*" + vector + type,
              "a" + string(COUNT, SOURCE<T>), store<T, COUNT>);
  }
}

template <class T>
void add_load_store_rules(Rules& rules, const string& type) {
  add_vector_rules<T, 1>(rules, "", type);
  add_vector_rules<T, 2>(rules, ".v2", type);
  add_vector_rules<T, 4>(rules, ".v4", type);
}

template <class T, class Update>
void add_atomic(Rules& rules, const string& operation, const string& type, Update) {
  string qualifiers = "(.global|" SHARED "|" ORDERING ")*", rest = qualifiers + operation + qualifiers + type;
  string sources(std::is_invocable_v<Update, T, T> ? 1 : 2, SOURCE<T>);
  rules.add("atom" + rest, TARGET<T> + ("a" + sources), atomic<T, Update, true>);
  if constexpr (std::is_invocable_v<Update, T, T>) rules.add("red" + rest, "a" + sources, atomic<T, Update, false>);
}

template <class U>
void add_atomic_rules(Rules& rules, const string& bits) {
  using S = std::make_signed_t<U>;
  add_atomic<U>(rules, ".add", ".[su]" + bits, [](U old, U a) { return old + a; });
  add_atomic<U>(rules, ".min", ".u" + bits, [](U old, U a) { return std::min(old, a); });
  add_atomic<U>(rules, ".max", ".u" + bits, [](U old, U a) { return std::max(old, a); });
  add_atomic<S>(rules, ".min", ".s" + bits, [](S old, S a) { return std::min(old, a); });
  add_atomic<S>(rules, ".max", ".s" + bits, [](S old, S a) { return std::max(old, a); });
  add_atomic<U>(rules, ".and", ".b" + bits, [](U old, U a) { return old & a; });
  add_atomic<U>(rules, ".or", ".b" + bits, [](U old, U a) { return old | a; });
  add_atomic<U>(rules, ".xor", ".b" + bits, [](U old, U a) { return old ^ a; });
  add_atomic<U>(rules, ".exch", ".b" + bits, [](U, U a) { return a; });
  add_atomic<U>(rules, ".cas", ".b" + bits, [](U old, U expected, U a) { return old == expected ? a : old; });
}

inline void add_memory_rules(Rules& rules) {
  add_load_store_rules<u8>(rules, ".[bu]8");
  add_load_store_rules<s8>(rules, ".s8");
  add_load_store_rules<u16>(rules, ".[bu]16");
  add_load_store_rules<s16>(rules, ".s16");
  add_load_store_rules<u32>(rules, ".[bsuf]32");
  add_load_store_rules<u64>(rules, ".[bsuf]64");

  add_atomic_rules<u32>(rules, "32");
  add_atomic_rules<u64>(rules, "64");
  add_atomic<u32>(rules, ".inc", ".u32", [](u32 old, u32 limit) { return old >= limit ? 0 : old + 1; });
  add_atomic<u32>(rules, ".dec", ".u32", [](u32 old, u32 limit) { return old == 0 || old > limit ? limit : old - 1; });
  add_atomic<float>(rules, ".add", ".f32", [](float old, float a) { return old + a; });

  rules.add("cp.async.c[ag]" SHARED ".global(" CACHING ")*", "aar", copy_async<false>);
  rules.add("cp.async.c[ag]" SHARED ".global(" CACHING ")*", "aarr", copy_async<true>);
  rules.add("cp.async.commit_group", "", commit_group);
  rules.add("cp.async.wait_group", "r", wait_group);
  rules.add("cp.async.wait_all", "", wait_all);

  rules.lanewise("cvta(.to)?.(global|const).u64", [](u64 a) { return a; });
  rules.lanewise("cvta" SHARED ".u64", [](u64 a) { return a + (SHARED_REGION << REGION_SHIFT); });
  rules.lanewise("cvta.to" SHARED ".u64", [](u64 a) { return a - (SHARED_REGION << REGION_SHIFT); });
  rules.lanewise("cvta.local.u64", [](u64 a) { return a + (LOCAL_REGION << REGION_SHIFT); });
  rules.lanewise("cvta.to.local.u64", [](u64 a) { return a - (LOCAL_REGION << REGION_SHIFT); });

  rules.add("membar.(cta|gl|sys)", "", do_nothing);
  rules.add("fence(.sc|" ORDERING ")+", "", do_nothing);
  rules.add("griddepcontrol.(wait|launch_dependents)", "", do_nothing);
  rules.add("prefetch(.global)?(.L1|.L2|" CACHING ")", "a", do_nothing);
  rules.add("createpolicy.fractional(" CACHING ")+.b64", "L", do_nothing);
  rules.add("createpolicy.fractional(" CACHING ")+.b64", "Lr", do_nothing);
}
