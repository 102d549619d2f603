// Hopper's warpgroup products, each line of inline PTX behind a name. A source that includes this builds for sm_90a.
//
// A warpgroup is four consecutive warps, the first a multiple of four. It computes sums[64][N] += A[64][16] * B[16][N]
// in the background. Its warp w owns rows 16w to 16w + 15: `a` is the A fragment of ptx.cuh, and sums[j] is the
// C fragment of columns 8j to 8j + 7. All four warps must make the same calls:
//
//   wait_copies<..>(); fence_proxy(); __syncthreads();   the tiles are written, and wgmma can see them
//   wgmma_fence(sums, a);                                after any other instruction has touched sums or written a
//   wgmma(sums, a, b); ...; wgmma_commit();              a group
//   wgmma_wait<0>(sums);                                 until here, only a wgmma of the same N may touch sums,
//                                                        and nothing may write a or the tiles
//   __syncthreads();                                     every warp has waited, so the tiles can be refilled
#pragma once
#include "common/ptx.cuh"

// ---- Tiles in shared memory
//
// A panel is rows of 128 bytes, placed by swizzled() of threads.cuh. Wider rows are cut into several panels.
// Each group of eight rows starts at a multiple of PANEL_ALIGNMENT, and GROUP_BYTES after the one before.

constexpr int PANEL_ROW_BYTES = 128, PANEL_ALIGNMENT = 8 * PANEL_ROW_BYTES;

template <bool TRANSPOSED = false, int GROUP_BYTES = PANEL_ALIGNMENT>
struct Descriptor {
  u32 low;  // the address, and from bit 16 the distance between panels, both in units of 16 bytes

  // The operand that starts this many bytes further on, counted as if nothing were swizzled.
  DEVICE Descriptor operator+(int bytes) const { return {low + bytes / 16}; }
  // The high word gives the distance between groups, and selects the 128-byte swizzle.
  DEVICE u64 bits() const { return u64(GROUP_BYTES / 16 | 1 << 30) << 32 | low; }
};

// A row of the panel is a column of B. The next 16 of K are at + 32.
// One product stays inside a panel, so the distance between panels is not read, and is 1 by convention.
template <int GROUP_BYTES = PANEL_ALIGNMENT>
DEVICE Descriptor<false, GROUP_BYTES> describe(const void* panel) {
  return {shared_address(panel) % (1 << 18) / 16 | 1 << 16};
}

// A row of the panel is 64 columns of a row of B, and the next 64 are `panel_bytes` further on.
// The next 16 of K are at + 2 * GROUP_BYTES.
template <int GROUP_BYTES = PANEL_ALIGNMENT>
DEVICE Descriptor<true, GROUP_BYTES> describe_transposed(const void* panel, int panel_bytes) {
  return {shared_address(panel) % (1 << 18) / 16 | panel_bytes / 16 << 16};
}

// Let wgmma see what this thread has stored, and the copies that it has waited for. A barrier must follow.
DEVICE void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Ordering

// Keep the compiler from moving this value's arithmetic across a fence or a wait. It is no instruction.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(half2& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Order earlier uses of registers before the products that follow. Name the arrays that were written.
template <class... Arrays>
DEVICE void wgmma_fence(Arrays&... written) {
  (pin(written), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Close a group of products. An empty group counts too.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Wait for all but this warp's newest PENDING groups. Name the sums that are then complete, and will be read.
template <int PENDING, class... Arrays>
DEVICE void wgmma_wait(Arrays&... complete) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(complete), ...);
}

// ---- Products
//
// The instruction names each of its N / 2 sums, and `asm` numbers the other operands after them.

#define SUMS_8(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_32(j) SUMS_8(j), SUMS_8(j + 1), SUMS_8(j + 2), SUMS_8(j + 3)
#define SUMS_64(j) SUMS_32(j), SUMS_32(j + 4)
#define SUMS_128(j) SUMS_64(j), SUMS_64(j + 8)
#define TEN(tens) ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" \
                  #tens "7, %" #tens "8, %" #tens "9"
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19" TEN(2) ", %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39" TEN(4) TEN(5) ", %60, %61, %62, %63"

// OPERANDS are A, B, whether to keep the sums, the signs of A and B, and whether B is transposed.
#define WGMMA_OF(TYPE, N, KEEP, OPERANDS)                                                                   \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;\n"                                      \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N "}, " OPERANDS "; }" \
               : SUMS_##N(0)                                                                                \
               : "r"(int(keep)), "l"(b.bits()), "n"(int(TRANSPOSED)),                                       \
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])                                                 \
               : "memory")
#define WGMMA(N, ...)                                                     \
  if constexpr (8 * TILES == N && IS_BF16) WGMMA_OF("bf16", N, __VA_ARGS__); \
  else if constexpr (8 * TILES == N) WGMMA_OF("f16", N, __VA_ARGS__)

// Start sums = A * B, plus the old sums if `keep`. N is 8 * TILES.
template <bool IS_BF16 = BF16, int TILES, bool TRANSPOSED, int GROUP>
DEVICE void wgmma(float (&sums)[TILES][4], const half2 (&a)[4], Descriptor<TRANSPOSED, GROUP> b, bool keep = true) {
  static_assert(TILES == 4 || TILES == 8 || TILES == 16, "N is 32, 64 or 128");
  WGMMA(32, 16, "{%19, %20, %21, %22}, %17, keep, 1, 1, %18");
  WGMMA(64, 32, "{%35, %36, %37, %38}, %33, keep, 1, 1, %34");
  WGMMA(128, 64, "{%67, %68, %69, %70}, %65, keep, 1, 1, %66");
}

#undef WGMMA
#undef WGMMA_OF
#undef NAMES_128
#undef NAMES_64
#undef NAMES_32
#undef TEN
#undef SUMS_128
#undef SUMS_64
#undef SUMS_32
#undef SUMS_8
