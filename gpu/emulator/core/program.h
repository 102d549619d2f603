// What Python hands to the core. abi.py mirrors these layouts field for field.
#pragma once

#include "lanes.h"

// A register is one row of a warp's register file: 32 lanes of 32 bits. A narrower register uses the low
// bits of each lane. A 64-bit register spans two rows, as u64[32]. A predicate is a Mask in a row's first
// word. Immediates are rows too, so an operand is always just the number of a row.
struct alignas(32) Row {
  u32 lane[LANES];
};

// The first rows of every register file, filled in before a block starts.
enum SpecialRow { TID, NTID, CTAID_X, CTAID_Y, CTAID_Z, NCTAID_X, NCTAID_Y, NCTAID_Z, WARPID, DYNAMIC_SMEM };

enum class Space : u32 { Generic, Global, Shared, Local, Param };

// What an instruction asks of the scheduler.
enum class Flow : u32 {
  Plain,
  Branch,  // to the instruction whose index is operand 0
  Exit,
  Members,           // waits for the lanes of its member mask: shfl, vote, __syncwarp
  WholeWarp,         // waits for all 32 lanes: mma, ldmatrix
  Barrier,           // waits for every live thread of the block
  UnalignedBarrier,  // the same, but other warps may wait at another such instruction
};

struct Address {
  u32 row;
  u32 is_wide;  // the base register has 64 bits
  s64 offset;
};

struct Traffic {
  u64 bytes_read, bytes_written, sectors_read, sectors_written;  // global memory
  u64 wavefronts, bank_conflicts;                                // shared memory
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, Instruction&, Mask);

struct Instruction {
  Handler run;
  u64 executed;
  Flow flow;
  u32 guard;        // the row of a predicate; unguarded instructions name one that is always true
  Mask negate;      // flips the guard
  u32 operand[20];  // rows, in PTX order, without the addresses and the member mask
  u32 members;      // the row of the member mask
  Space space;
  u32 line;
  Address address[2];
  Traffic traffic;
};

// Bytes [start, stop) of a block's shared memory hold one variable.
struct Extent {
  u32 start, stop;
};

struct Launch {
  Instruction* code;
  const void* rows;  // a warp's register file as it starts: constants, and poison elsewhere
  const u8* parameters;
  const Extent* shared_variables;  // the first is the dynamic array
  u32 row_count, parameter_bytes, shared_variable_count, local_bytes;
  u32 grid[3];
  u32 threads;
  u32 reverse;
};

struct Report {
  u32 block[3];
  u32 thread, line, other_line;
  char what[256];
};
