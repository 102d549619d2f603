// Cuts an image tile into patches, for the matmul that embeds them. Bound by memory.
//
//   pixels  u8    [rows * patch][columns * patch][3]
//   out     half  [rows * columns][width]   a patch as [y][x][colour], each (byte - 128) / 128, and then zeros
//
// Work:  a block for each patch.
// Needs: width % 2 == 0. Reference: gpu/cpu/vision.py.
#include "common/ptx.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) vision_patches(const u8* pixels, int patch, int columns, int width, half* out) {
  const u32 run = 3 * patch, line = columns * run;
  const u8* corner = pixels + size_t(blockIdx.x / columns) * patch * line + blockIdx.x % columns * run;
  const auto value = [&](u32 i) { return i < patch * run ? (corner[i / run * line + i % run] - 128) / 128.f : 0.f; };
  half2* pairs = reinterpret_cast<half2*>(out + size_t(blockIdx.x) * width);
#pragma unroll 1
  for (int i = threadIdx.x; i < width / 2; i += THREADS) pairs[i] = pack(value(2 * i), value(2 * i + 1));
}
