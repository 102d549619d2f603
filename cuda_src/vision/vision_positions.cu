// Position embeddings for a grid of any size: the learned square, interpolated bilinearly. Bound by L2.
//
//   table        f32  [side][side][width]
//   coordinates  i32  [patches][2]          the row and column of each
//   out          f32  [patches][width]
//
// A patch lies at (row * row_step, column * column_step) in the square.
//
// Work:  a block for each patch.
// Needs: width % 8 == 0. Reference: gpu/cpu/vision.py.
#include "common/threads.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) vision_positions(const float* table, int side, int width, const int* coordinates, float row_step,
                                 float column_step, float* out) {
  const float y = coordinates[2 * blockIdx.x] * row_step, x = coordinates[2 * blockIdx.x + 1] * column_step;
  const int top = y, left = x, bottom = min(top + 1, side - 1), right = min(left + 1, side - 1);
  const auto blend = [](float from, float to, float share) { return fmaf(to - from, share, from); };
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) {
    const auto at = [&](int row, int column) {
      return reinterpret_cast<const Floats8*>(table + size_t(row * side + column) * width)[chunk];
    };
    const Floats8 a = at(top, left), b = at(top, right), c = at(bottom, left), d = at(bottom, right);
    Floats8 values;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values.at[i] = blend(blend(a.at[i], b.at[i], x - left), blend(c.at[i], d.at[i], x - left), y - top);
    reinterpret_cast<Floats8*>(out + size_t(blockIdx.x) * width)[chunk] = values;
  }
}
