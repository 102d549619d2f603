// What a warp remembers of its wgmma instructions, and the rules for their registers:
//
//   Until a wait covers a product's group, nothing may write its A, and nothing may touch its sums but a later
//   product of the same shape.
//   wgmma.fence precedes the first product, and separates any other use of those registers from the next product.
//
// Groups and fences are numbered through all blocks and launches, so that history goes stale and is never cleared.
#pragma once

#include <algorithm>
#include <vector>

#include "lanes.h"

// Sixteen bytes of shared memory that a product is reading.
struct TileRead {
  u64 group;
  u32 offset, line;
};

// One wgmma instruction of any kind, with the operands on which the four warps must agree.
struct WarpgroupStep {
  u32 line;
  u64 a = 0, b = 0;  // descriptors
  bool keep = false;

  bool operator==(const WarpgroupStep&) const = default;
};

class Products {
 public:
  std::vector<TileRead> tile_reads;  // oldest first
  std::vector<WarpgroupStep> steps;  // since the last barrier

  void start_block(u32 row_count) {
    if (uses.size() < row_count) uses.resize(row_count);
    fences_before_block = fences;
  }

  void fence() { ++fences; }
  void commit() { ++committed; }
  void wait(u32 spared) { completed = std::max(completed, committed - std::min<u64>(committed, spared)); }
  u64 open_group() const { return committed + 1; }
  bool is_running(u64 group) const { return group > completed; }

  // Another instruction uses a register that some product names.
  void read(u32 row, u32 line) {
    require_complete(uses[row].as_sum, "read of an accumulator");
    uses[row].read = {fences, line};
  }

  void write(u32 row, u32 line) {
    require_idle(uses[row]);
    uses[row].written = {fences, line};
  }

  // The compiler copies sums from name to name, even while they are being computed, and the assembler then gives
  // both names one register. So a mov is no use of its source, whose history it passes on.
  void move(u32 target, u32 source) {
    if (!is_running(uses[source].as_sum.number)) require_idle(uses[target]);
    uses[target] = {.as_sum = uses[source].as_sum, .written = uses[source].written, .columns = uses[source].columns};
  }

  void use_as_a(u32 row, u32 line) {
    Use& use = uses[row];
    require_complete(use.as_sum, "read of an accumulator");
    require_fence(use.written, "the write of an A register");
    use.as_a = {open_group(), line};
  }

  void use_as_sum(u32 row, u32 columns, u32 line) {
    Use& use = uses[row];
    if (fences == fences_before_block) throw Fault{"no wgmma.fence precedes the first product"};
    require_complete(use.as_a, "write to an A register");
    if (columns != use.columns) require_complete(use.as_sum, "a product of another shape on an accumulator");
    require_fence(use.written, "the write of an accumulator");
    require_fence(use.read, "the read of an accumulator");
    use.as_sum = {open_group(), line};
    use.columns = columns;
  }

 private:
  struct Event {
    u64 number = 0;  // of a product's group, or of the last fence before another instruction
    u32 line = 0;
  };
  struct Use {
    Event as_sum, as_a, read, written;
    u32 columns = 0;
  };

  std::vector<Use> uses;  // by row
  u64 committed = 0, completed = 0, fences = 0, fences_before_block = 0;

  void require_complete(Event product, const char* what) const {
    if (is_running(product.number)) [[unlikely]]
      throw Fault{text("%s of a wgmma that the warp has not waited for", what), 0, product.line};
  }

  void require_idle(const Use& use) const {
    require_complete(use.as_sum, "write to an accumulator");
    require_complete(use.as_a, "write to an A register");
  }

  void require_fence(Event access, const char* what) const {
    if (access.line && access.number == fences) [[unlikely]]
      throw Fault{text("no wgmma.fence lies between %s and this product", what), 0, access.line};
  }
};
