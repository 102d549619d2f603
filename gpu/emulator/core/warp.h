// The state of a running block and of its warps, and typed views of their registers.
#pragma once

#include <span>
#include <type_traits>
#include <vector>

#include "global_memory.h"
#include "products.h"
#include "program.h"
#include "shared_memory.h"

// How a row holds one lane's value of type T. Narrow integers are extended as their type asks.
template <class T>
using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
Word<T> to_word(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<Word<T>>(value);
  else return Word<T>(value);
}

template <class T>
T from_word(Word<T> word) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<T>(word);
  else return T(word);
}

// Lanes of a warp that stand at the same instruction.
struct Path {
  u32 pc;
  Mask lanes;
  bool is_waiting = false;  // at a collective, for other lanes
};

// One cp.async instruction. Each lane stays in it until that lane's wait covers its group.
struct AsyncCopy {
  Mask lanes;
  u32 bytes;
  u32 offset[LANES], group[LANES];
};

struct Block {
  const Launch& launch;
  GlobalMemory& global;
  SharedMemory& shared;
  std::span<Warp> warps;
};

struct Warp {
  Block* block;
  u16 index;
  std::vector<Row> rows;
  std::vector<u8> local;  // [lane][local_bytes]

  Mask alive;
  Path path;                 // the lanes that are running
  std::vector<Path> parked;  // the other live lanes
  u32 loop_turns;

  WarpOrder order;
  std::vector<AsyncCopy> copies;
  u32 committed_groups[LANES];
  Products products;

  template <class T>
  Word<T>* words(u32 row) {
    return reinterpret_cast<Word<T>*>(rows[row].lane);
  }

  Mask& predicate(u32 row) { return rows[row].lane[0]; }

  // An operand that PTX requires to be an immediate.
  u32 immediate(u32 row) const { return rows[row].lane[0]; }

  template <class T>
  T read(u32 row, int lane) {
    if constexpr (std::is_same_v<T, bool>) return (predicate(row) & LANE_BIT[lane]) != 0;
    else return from_word<T>(words<T>(row)[lane]);
  }

  template <class W>
  void write(u32 row, const W (&values)[LANES], Mask lanes) {
    if (lanes == ALL_LANES) [[likely]]
      copy_row(words<W>(row), values);
    else blend(words<W>(row), values, lanes);
  }

  void write_predicate(u32 row, Mask values, Mask lanes) {
    predicate(row) = (predicate(row) & ~lanes) | (values & lanes);
  }

 private:
  template <class W>
  static void copy_row(W* __restrict target, const W* __restrict values) {
#pragma GCC unroll 32  // so that results go straight from the host's vector registers to the row
    for (int lane = 0; lane < LANES; ++lane) target[lane] = values[lane];
  }

  template <class W>
  [[gnu::noinline]] static void blend(W* __restrict target, const W* __restrict values, Mask lanes) {
    for (int lane = 0; lane < LANES; ++lane) target[lane] = lanes & LANE_BIT[lane] ? values[lane] : target[lane];
  }
};
