// mma and ldmatrix. Lane 4g + t holds these parts of each fragment, the first of a pair in the low half:
//
//   A 16x16  register i: row g + 8(i % 2), columns 8(i / 2) + 2t and the next
//   B 16x8   register i: column g,         rows    8i + 2t and the next
//   C 16x8   register i: row g + 8(i / 2), column  2t + i % 2
#pragma once

#include "addressing.h"
#include "rounding.h"
#include "rules.h"

// D = A * B + C, with A and B as [register][g][2t + half]. Products are exact in float, and are added in k's order.
inline void multiply_fragments(Warp& warp, const float a[4][8][8], const float b_registers[2][8][8], const u32* c_rows,
                               const u32* d_rows) {
  // A row of B or C is one vector, with the even columns first, as that is how C lies in registers.
  using Columns = float __attribute__((vector_size(32)));
  alignas(32) float b[16][8], d[16][8];
  for (int k = 0; k < 16; ++k)
    for (int g = 0; g < 8; ++g) b[k][g % 2 * 4 + g / 2] = b_registers[k / 8][g][k % 8];

  for (int half = 0; half < 2; ++half) {  // rows 0 to 7, then 8 to 15
    const float* even = reinterpret_cast<const float*>(warp.words<float>(c_rows[2 * half]));
    const float* odd = reinterpret_cast<const float*>(warp.words<float>(c_rows[2 * half + 1]));
    Columns sums[8];
    for (int g = 0; g < 8; ++g) {
      const float *e = even + 4 * g, *o = odd + 4 * g;
      sums[g] = Columns{e[0], e[1], e[2], e[3], o[0], o[1], o[2], o[3]};
    }
    for (int k = 0; k < 16; ++k)
      for (int g = 0; g < 8; ++g) sums[g] += a[k / 8 * 2 + half][g][k % 8] * *reinterpret_cast<const Columns*>(b[k]);
    memcpy(d[8 * half], sums, sizeof sums);
  }

  for (int i = 0; i < 4; ++i) {
    u32* target = warp.words<float>(d_rows[i]);
    for (int g = 0; g < 8; ++g) memcpy(target + 4 * g, &d[g + 8 * (i / 2)][i % 2 * 4], 4 * sizeof(float));
  }
}

// d[4], a[4], b[2], c[4].
template <class Format>
[[gnu::flatten]] void mma_m16n8k16(Warp& warp, Instruction& in, Mask) {
  alignas(32) float ab[6][8][8];
  for (int i = 0; i < 6; ++i) widen_row<Format>(warp.words<u32>(in.operand[4 + i]), ab[i][0]);
  multiply_fragments(warp, ab, ab + 4, in.operand + 10, in.operand);
}

// The same operands, with four signed bytes in each register of A and B. Sums wrap, as they do without `.satfinite`.
[[gnu::flatten]] inline void mma_m16n8k32_s8(Warp& warp, Instruction& in, Mask) {
  const u32 *d_rows = in.operand, *ab_rows = in.operand + 4, *c_rows = in.operand + 10;
  alignas(32) short a[16][32], b[8][32];  // [row of A, or column of B][k]
  for (int i = 0; i < 6; ++i) {
    const auto* bytes = reinterpret_cast<const signed char*>(warp.words<u32>(ab_rows[i]));
    for (int g = 0; g < 8; ++g) {
      short* half_row = i < 4 ? &a[g + 8 * (i % 2)][16 * (i / 2)] : &b[g][16 * (i - 4)];
      for (int k = 0; k < 16; ++k) half_row[k] = bytes[16 * g + k];
    }
  }

  u32 d[4][LANES];
  for (int i = 0; i < 4; ++i)
    for (int lane = 0; lane < LANES; ++lane) {
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + 8 * (i / 2)][k] * b[lane % 4 * 2 + i % 2][k];
      d[i][lane] = warp.words<u32>(c_rows[i])[lane] + u32(sum);
    }
  for (int i = 0; i < 4; ++i) memcpy(warp.words<u32>(d_rows[i]), d[i], sizeof d[i]);
}

// sm_75's half of m16n8k16: d[4], a[2], b[1], c[4].
[[gnu::flatten]] inline void mma_m16n8k8(Warp& warp, Instruction& in, Mask) {
  alignas(32) float ab[3][8][8], d[4][LANES];
  for (int i = 0; i < 3; ++i) widen_row<F16>(warp.words<u32>(in.operand[4 + i]), ab[i][0]);
  for (int i = 0; i < 4; ++i) {
    memcpy(d[i], warp.words<float>(in.operand[7 + i]), sizeof d[i]);
    for (int lane = 0; lane < LANES; ++lane)
      for (int k = 0; k < 8; ++k) d[i][lane] += ab[i / 2][lane / 4][k] * ab[2][lane % 4 * 2 + i % 2][k];
  }
  for (int i = 0; i < 4; ++i) memcpy(warp.words<float>(in.operand[i]), d[i], sizeof d[i]);
}

// sm_75's quarter of m16n8k32: d[2], a[1], b[1], c[2].
[[gnu::flatten]] inline void mma_m8n8k16_s8(Warp& warp, Instruction& in, Mask) {
  const auto* a = reinterpret_cast<const signed char*>(warp.words<u32>(in.operand[2]));
  const auto* b = reinterpret_cast<const signed char*>(warp.words<u32>(in.operand[3]));
  u32 d[2][LANES];
  for (int i = 0; i < 2; ++i)
    for (int lane = 0; lane < LANES; ++lane) {
      int sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[lane / 4 * 16 + k] * b[(lane % 4 * 2 + i) * 16 + k];
      d[i][lane] = warp.words<u32>(in.operand[4 + i])[lane] + u32(sum);
    }
  for (int i = 0; i < 2; ++i) memcpy(warp.words<u32>(in.operand[i]), d[i], sizeof d[i]);
}

// sm_70's four 8x8x4 products: d[8], a[2], b[2], c[8]. Each is done by four lanes of the low half of the warp, which
// give rows and columns 0 to 3, and the four that lie 16 above them, which give 4 to 7.
[[gnu::flatten]] inline void mma_m8n8k4(Warp& warp, Instruction& in, Mask) {
  alignas(32) float ab[4][LANES][2], d[8][LANES];
  for (int i = 0; i < 4; ++i) widen_row<F16>(warp.words<u32>(in.operand[8 + i]), ab[i][0]);
  for (int i = 0; i < 8; ++i) {
    memcpy(d[i], warp.words<float>(in.operand[12 + i]), sizeof d[i]);
    for (int lane = 0; lane < LANES; ++lane) {
      const int row = (lane & 1) + (i & 2) + (lane < 16 ? 0 : 4), column = (i & 4) + (lane & 2) + (i & 1);
      const auto giver = [&](int index) { return (lane & 12) + index % 4 + index / 4 * 16; };
      for (int k = 0; k < 4; ++k) d[i][lane] += ab[k / 2][giver(row)][k % 2] * ab[2 + k / 2][giver(column)][k % 2];
    }
  }
  for (int i = 0; i < 8; ++i) memcpy(warp.words<float>(in.operand[i]), d[i], sizeof d[i]);
}

// d = c + the products of four pairs of signed bytes. We use it only in whole warps, in place of an mma.
inline void dp4a(Warp& warp, Instruction& in, Mask) {
  const auto* a = reinterpret_cast<const signed char*>(warp.words<u32>(in.operand[1]));
  const auto* b = reinterpret_cast<const signed char*>(warp.words<u32>(in.operand[2]));
  u32 d[LANES];
  for (int lane = 0; lane < LANES; ++lane) {
    d[lane] = warp.words<u32>(in.operand[3])[lane];
    for (int k = 4 * lane; k < 4 * lane + 4; ++k) d[lane] += u32(a[k] * b[k]);
  }
  memcpy(warp.words<u32>(in.operand[0]), d, sizeof d);
}

// Lane 8i + r gives the address of row r of matrix i, and counts as its reader. Register i receives
// elements 2t and 2t + 1 of row g, or with `.trans` of column g.
template <int MATRICES, bool TRANSPOSES>
void load_matrices(Warp& warp, Instruction& in, Mask) {
  Addresses source(warp, in);
  source.resolve<Access::Read>(in.space, ALL_LANES >> (LANES - 8 * MATRICES), 16);
  for (int i = 0; i < MATRICES; ++i) {
    u16* target = reinterpret_cast<u16*>(warp.words<u32>(in.operand[i]));  // as [8][8]
    for (int row = 0; row < 8; ++row) {
      const u16* elements = reinterpret_cast<const u16*>(source.host[8 * i + row]);
      if constexpr (TRANSPOSES) {
        for (int column = 0; column < 8; ++column) target[8 * column + row] = elements[column];
      } else {
        memcpy(target + 8 * row, elements, 16);
      }
    }
  }
}

template <int MATRICES>
void add_ldmatrix(Rules& rules) {
  string shape = "(.m8n8)?.x" + std::to_string(MATRICES), rest = "(.m8n8)?(.shared(::cta)?)?.b16";
  string signature = string(MATRICES, 'R') + "a";
  rules.add("ldmatrix.sync.aligned" + shape + rest, signature, load_matrices<MATRICES, false>, Flow::WholeWarp);
  rules.add("ldmatrix.sync.aligned" + shape + ".trans" + rest, signature, load_matrices<MATRICES, true>,
            Flow::WholeWarp);
}

inline void add_tensor_core_rules(Rules& rules) {
  string mma = "mma.sync.aligned.m16n8k16.row.col.f32", signature = "RRRRrrrrrrrrrr";
  rules.add(mma + ".f16.f16.f32", signature, mma_m16n8k16<F16>, Flow::WholeWarp);
  rules.add(mma + ".bf16.bf16.f32", signature, mma_m16n8k16<BF16>, Flow::WholeWarp);
  rules.add("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", signature, mma_m16n8k32_s8, Flow::WholeWarp);
  rules.add("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", "RRRRrrrrrrr", mma_m16n8k8, Flow::WholeWarp);
  rules.add("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32", "RRrrrr", mma_m8n8k16_s8, Flow::WholeWarp);
  rules.add("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", string(8, 'R') + string(12, 'r'), mma_m8n8k4,
            Flow::WholeWarp);
  rules.add("dp4a.s32.s32", "Rrrr", dp4a, Flow::WholeWarp);
  add_ldmatrix<1>(rules);
  add_ldmatrix<2>(rules);
  add_ldmatrix<4>(rules);
}
