// Hopper's warpgroup products. Warp w of the four owns rows 16w to 16w + 15 and needs no other warp's registers,
// so each warp runs alone. Its A and each eight columns of its sums are the fragments of tensor_cores.h.
//
// The sums are computed at once. Nothing can see that, since touching them or the operands before the wait is a
// fault: products.h has the rules for registers, and races.h those for shared memory.
#pragma once

#include "tensor_cores.h"

constexpr u32 WARPGROUP = 4;  // warps

// An operand in shared memory, as its descriptor gives it. Its rows are those of A, or the columns of B.
class SharedOperand {
 public:
  const u64 descriptor;

  SharedOperand(Warp& warp, const Instruction& in, u32 descriptor_row, u32 transposed_row)
      : descriptor(warp.read<u64>(descriptor_row, 0)),
        warp(warp),
        line(in.line),
        is_transposed(warp.immediate(transposed_row)) {
    if (Mask others = lanes_where([&](int lane) { return warp.read<u64>(descriptor_row, lane) != descriptor; }))
      throw Fault{"the lanes of a warp give wgmma different descriptors", first_lane(others)};
    if (descriptor & ~KNOWN_BITS)
      throw Fault{text("the descriptor %#" PRIx64 " has a base offset or a reserved bit", descriptor)};
    array = warp.block->shared.array_at(field(0));
  }

  // Eight rows from `row`, and eight of K from `k`.
  template <class Format>
  void load(u32 row, u32 k, float (&values)[8][8]) {
    alignas(32) u16 lines[8][8], turned[8][8];  // a line is a row, or if transposed one k
    const u32 first = field(0) + offset_of(row, k);
    for (u32 i = 0; i < 8; ++i) {
      const u32 plain = first + i * width, offset = plain ^ (plain >> 3 & (width - 16));
      memcpy(lines[i], warp.block->shared.start_tile_read({warp.order, u8(warp.index), line}, array, offset), 16);
      warp.products.tile_reads.push_back({warp.products.open_group(), offset, line});
    }
    if (is_transposed)
      for (int i = 0; i < 64; ++i) turned[i / 8][i % 8] = lines[i % 8][i / 8];
    widen_row<Format>(reinterpret_cast<const u32*>(is_transposed ? turned : lines), values[0]);
  }

 private:
  static constexpr u64 KNOWN_BITS = 0xC000'3FFF'3FFF'3FFF;
  Warp& warp;
  const u32 line;
  const bool is_transposed;
  const u32 width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;  // of a line, in bytes; 16 is unswizzled
  Extent array;

  u32 field(int bit) const { return (descriptor >> bit & 0x3FFF) * 16; }

  // From the start address, before the swizzle.
  u32 offset_of(u32 row, u32 k) const {
    const u32 leading = field(16), stride = field(32);
    if (width == 16) return row / 8 * stride + k / 8 * leading;
    if (is_transposed) return 2 * row / width * leading + 2 * row % width + k / 8 * stride;
    return row / 8 * stride + 2 * k;
  }
};

// sums, a[4] or A's descriptor, B's descriptor, keep, A's sign, B's sign, [A is transposed,] B is transposed.
template <class Format, bool A_IS_SHARED>
[[gnu::flatten]] void multiply_async(Warp& warp, Instruction& in, Mask) {
  const u32 *list = warp.words<u32>(in.operand[0]), *sums = list + 1, columns = 2 * list[0];
  const u32 *a_rows = in.operand + 1, *rest = a_rows + (A_IS_SHARED ? 1 : 4);
  const Mask keep = warp.predicate(rest[1]);
  if (keep && keep != ALL_LANES) throw Fault{"the lanes of a warp disagree on whether wgmma keeps its sums"};
  for (u32 i = 0; i < columns / 2; ++i) {
    warp.products.use_as_sum(sums[i], columns, in.line);
    if (!keep) warp.rows[sums[i]] = {};
  }

  SharedOperand shared_b(warp, in, rest[0], rest[4 + A_IS_SHARED]);
  WarpgroupStep step{.line = in.line, .b = shared_b.descriptor, .keep = keep != 0};
  alignas(32) float a[4][8][8], b[2][8][8];
  if constexpr (A_IS_SHARED) {
    SharedOperand shared_a(warp, in, a_rows[0], rest[4]);
    step.a = shared_a.descriptor;
    for (int i = 0; i < 4; ++i) shared_a.load<Format>(warp.index % WARPGROUP * 16 + i % 2 * 8, i / 2 * 8, a[i]);
  } else {
    for (int i = 0; i < 4; ++i) {
      warp.products.use_as_a(a_rows[i], in.line);
      widen_row<Format>(warp.words<u32>(a_rows[i]), a[i][0]);
    }
  }
  if (warp.immediate(rest[2]) != warp.immediate(rest[3]))
    for (int i = 0; i < 256; ++i) a[i / 64][i / 8 % 8][i % 8] *= -1;
  warp.products.steps.push_back(step);

  for (u32 column = 0; column < columns; column += 8) {
    for (int i = 0; i < 2; ++i) shared_b.load<Format>(column, 8 * i, b[i]);
    multiply_fragments(warp, a, b, sums + column / 2, sums + column / 2);
  }
  // A wavefront is 128 bytes, and the four warps share one reading of B.
  in.traffic.wavefronts += (A_IS_SHARED ? 4 : 0) + (warp.index % WARPGROUP ? 0 : columns / 4);
}

inline void fence_products(Warp& warp, Instruction& in, Mask) {
  warp.products.steps.push_back({in.line});
  warp.products.fence();
}

inline void commit_products(Warp& warp, Instruction& in, Mask) {
  warp.products.steps.push_back({in.line});
  warp.products.commit();
}

inline void wait_products(Warp& warp, Instruction& in, Mask) {
  Products& products = warp.products;
  products.steps.push_back({in.line});
  products.wait(warp.immediate(in.operand[0]));
  auto read = products.tile_reads.begin();
  for (; read != products.tile_reads.end() && !products.is_running(read->group); ++read)
    warp.block->shared.races.end_tile_read({warp.order, u8(warp.index), read->line}, read->offset);
  products.tile_reads.erase(products.tile_reads.begin(), read);
}

inline void fence_proxy(Warp& warp, Instruction&, Mask lanes) {
  warp.block->shared.races.fence_proxy(warp.index, lanes);
}

// The scheduler calls this for each warp, once all stand at a barrier or have exited.
inline void check_warpgroup(Warp& warp) {
  const std::span<Warp> warps = warp.block->warps;
  const u32 first = warp.index / WARPGROUP * WARPGROUP;
  const auto &own = warp.products.steps, &model = warps[first].products.steps;
  if (!own.empty() && first + WARPGROUP > warps.size())
    throw Fault{text("wgmma needs four warps, but its warpgroup has %zu", warps.size() - first), 0, own[0].line};
  if (auto [ours, theirs] = std::ranges::mismatch(own, model); ours != own.end() || theirs != model.end())
    throw Fault{text("divergent warpgroup: warp %u has not run the same wgmma with the same operands", first), 0,
                (ours != own.end() ? ours : theirs)->line};
  if (!warp.alive && !warp.products.tile_reads.empty())
    throw Fault{"the warp exits before it has waited for a wgmma", 0, warp.products.tile_reads[0].line};
}

template <class Format>
void add_product_rules(Rules& rules, const string& types) {
  for (int columns = 8; columns <= 256; columns += 8) {
    string opcode = "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + "k16.f32" + types;
    string sums(columns / 2, 's');
    rules.add(opcode, sums + "rrrrlprrr", multiply_async<Format, false>, Flow::WholeWarp);
    rules.add(opcode, sums + "llprrrr", multiply_async<Format, true>, Flow::WholeWarp);
  }
}

inline void add_wgmma_rules(Rules& rules) {
  add_product_rules<F16>(rules, ".f16.f16");
  add_product_rules<BF16>(rules, ".bf16.bf16");
  rules.add("wgmma.fence.sync.aligned", "", fence_products, Flow::WholeWarp);
  rules.add("wgmma.commit_group.sync.aligned", "", commit_products, Flow::WholeWarp);
  rules.add("wgmma.wait_group.sync.aligned", "r", wait_products, Flow::WholeWarp);
  rules.add("fence.proxy.async(.shared::cta)?", "", fence_proxy);

  // watching.py puts these before other instructions' uses of the products' registers.
  rules.add("watch.read", "r", [](Warp& warp, Instruction& in, Mask) { warp.products.read(in.operand[0], in.line); });
  rules.add("watch.write", "r", [](Warp& warp, Instruction& in, Mask) { warp.products.write(in.operand[0], in.line); });
  rules.add("watch.move", "rr",
            [](Warp& warp, Instruction& in, Mask) { warp.products.move(in.operand[0], in.operand[1]); });
}
