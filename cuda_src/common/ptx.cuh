// Every line of inline PTX, each behind a name. No CUDA header is needed, so NVRTC alone builds us.
//
// BF16 (0 or 1) says what `half` means in this build, and so what the 16-bit wrappers take by default.
// TIER is the oldest architecture whose instructions a build may use: 70, 75 or 80. It is ours and not
// __CUDA_ARCH__, so that any card can run an older one's code. Below 80 there is no arithmetic in bf16.
// OVERLAP is set by gpu/cuda/compiler.py for the cards that have it, unless the source's own macros say otherwise.
//
// Tensor-core fragments, for lane = 4g + t. A 16-bit register holds two neighbours, the first in its low half.
//   A  16 x 16   a[i] is row g + 8(i % 2), columns 8(i / 2) + 2t and the next
//   B  16 x 8    b[i] is column g, rows 8i + 2t and the next
//   C  16 x 8    c[i] is row g + 8(i / 2), column 2t + i % 2
#pragma once

// Shared memory is what limits our occupancy. The 1 stops the assembler from spilling to fit more blocks.
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
// A kernel whose registers are limited, so that `blocks` blocks, of it or of the next, fit an SM.
// The older cards overlap no launches, and need the registers for their copies.
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, TIER < 80 ? 1 : blocks) void
#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct half { u16 bits; };
struct fp16 { u16 bits; };  // for what is fp16 in every build
using half2 = u32;

// ---- Conversions, rounding to nearest even

template <bool IS_BF16 = BF16>
DEVICE half2 pack(float low, float high) {
  half2 pair;
  if constexpr (TIER < 80) {
    const auto narrowed = [](float value) {
      const u32 bits = __float_as_uint(value);
      u16 rounded = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      if (!IS_BF16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
      return u32(rounded);
    };
    pair = narrowed(low) | narrowed(high) << 16;
  } else if (IS_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE float2 unpack_fp16(u32 pair) {
  float2 values;
  asm("cvt.f32.f16 %0, %1;" : "=f"(values.x) : "h"(u16(pair)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(values.y) : "h"(u16(pair >> 16)));
  return values;
}

template <bool IS_BF16 = BF16>
DEVICE float2 unpack(half2 pair) {
  return IS_BF16 ? float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)} : unpack_fp16(pair);
}

// ---- Arithmetic

// a * b + c on both halves, rounded once. It is the only packed bf16 arithmetic that sm_80 has.
template <bool IS_BF16 = BF16>
DEVICE half2 fma2(half2 a, half2 b, half2 c) {
  half2 result;
  if (IS_BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (bits & mask) | fill in one instruction. With two constants the compiler would spend two.
DEVICE u32 mask_or(u32 bits, u32 mask, u32 fill) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(fill));
  return result;
}

// The bits of `ones` where the mask has them, and those of `zeros` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(ones), "r"(zeros));
  return result;
}

// One half of a pair, in both halves. Written so, it becomes part of the instruction that reads it.
DEVICE half2 twice(half2 pair, int side) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[side]));
  return pair;
}

// 2^x to within 2 ulp, and 0 for minus infinity.
DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#if TIER == 70

// Four 8 x 8 x 4 products at once. Quadpair q is lanes 4q to 4q + 3 and 4q + 16 to 4q + 19, its members 0 to 7.
// Member j gives row j of A and column j of B, and d[i] is row (j & 5) + (i & 2), column (j & 2) + (i & 5).
DEVICE void mma_in_quadpairs(float (&d)[8], half2 a0, half2 a1, half2 b0, half2 b1) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
               "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
               : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

DEVICE int dot_bytes(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

DEVICE u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

DEVICE u32 load_shared_half(u32 address) {
  u16 bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
  return bits;
}

#include "common/volta.cuh"
#endif

// C += A * B across the warp, summed in fp32.
template <bool IS_BF16 = BF16>
DEVICE void mma(float (&c)[4], const half2 (&a)[4], half2 b0, half2 b1) {
  static_assert(TIER >= 80 || !IS_BF16, "older tensor cores take only fp16");
#if TIER == 70
  volta_mma(c, a, b0, b1);
#elif TIER == 75
#pragma unroll
  for (int side = 0; side < 2; ++side)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[2 * side]), "r"(a[2 * side + 1]), "r"(side ? b1 : b0));
#else
#define MMA(TYPE)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "        \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if (IS_BF16) MMA("bf16");
  else MMA("f16");
#undef MMA
#endif
}

// The same on signed bytes, summed exactly in int32. A is 16 x 32 and B is 32 x 8, laid out byte for byte as above:
// a register holds four neighbours in place of two.
DEVICE void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TIER == 70
  volta_mma(c, a, b0, b1);
#elif TIER == 75
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                 : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#else
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// ---- Shared memory to fragments

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices. Lane 8i + r points at the 16 bytes of row r of matrix i,
// and m[i] receives row g, columns 2t and the next.
DEVICE void load_matrices(half2 (&m)[4], const void* row) {
#if TIER == 70
  volta_load_matrices<false>(m, shared_address(row));
#else
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
#endif
}

// The same, but m[i] receives column g, rows 2t and the next.
DEVICE void load_matrices_transposed(half2 (&m)[4], const void* row) {
#if TIER == 70
  volta_load_matrices<true>(m, shared_address(row));
#else
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
#endif
}

// ---- Global to shared memory, in the background

// The same pointer, with its history hidden. Constants added to it then become offsets within the copies,
// where the optimiser would have folded each into the index and worked out a 64-bit address of its own.
template <class T>
DEVICE const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Start copying 16 aligned bytes if `wanted`. Otherwise write zeros, and read nothing.
// Below sm_80 the bytes pass through registers: the warp stalls on them, and the SM's other warps fill the time.
DEVICE void copy_async_or_zero(void* shared, const void* global, bool wanted) {
#if TIER < 80
  uint4 v = {0, 0, 0, 0};
  if (wanted)
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(global)
                 : "memory");
  *static_cast<uint4*>(shared) = v;
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(wanted ? 16 : 0)
               : "memory");
#endif
}

DEVICE void copy_async(void* shared, const void* global) {
#if TIER < 80
  copy_async_or_zero(shared, global, true);
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
#endif
}

// Close a group of this thread's copies. An empty group counts too.
DEVICE void commit_copies() {
  if constexpr (TIER >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Wait for all but this thread's newest PENDING groups. Other threads need a barrier after it to see the data.
template <int PENDING>
DEVICE void wait_copies() {
  if constexpr (TIER >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Start bringing the line at this address into L2. It is a hint: no address and no timing can make it wrong.
DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// ---- Between launches
//
// OVERLAP is programmatic dependent launch (PDL), from sm_90. With it, a kernel that calls wait_for_inputs() may start
// while the one before it still runs. Until that call it may read only what no kernel of a step writes, and may write
// nothing. Every thread must make the call, since the next kernel's wait covers earlier ones only through ours.
// Never put __restrict__ on what a kernel writes: the compiler would move its loads above the wait.

// Return once the kernel before has ended, and its writes can be seen.
DEVICE void wait_for_inputs() {
  if constexpr (OVERLAP) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every block has called this or exited. Call it on fetching the last bytes, so that
// the next one's weights keep memory busy through our last sums and its first. Further calls do nothing.
DEVICE void let_next_start() {
  if constexpr (OVERLAP) asm volatile("griddepcontrol.launch_dependents;");
}

// ---- Between blocks

// Read what another block of this launch wrote. L1 is not coherent, so this goes to L2.
DEVICE float4 load_coherent(const float4* pointer) {
  float4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(pointer)
               : "memory");
  return v;
}

DEVICE int load_coherent(const int* pointer) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}
