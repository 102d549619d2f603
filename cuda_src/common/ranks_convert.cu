// Partial sums to bf16 and back, to halve what crosses a slow link. A thread takes a chunk of eight.
#include "common/threads.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) ranks_convert(float* wide, half* narrow, int chunks, int narrowing) {
  const int chunk = blockIdx.x * THREADS + threadIdx.x;
  if (chunk >= chunks) return;
  Floats8& values = reinterpret_cast<Floats8*>(wide)[chunk];
  uint4& packed = reinterpret_cast<uint4*>(narrow)[chunk];
  if (narrowing) {
    packed = pack(Floats8(values));
  } else {
    const uint4 pairs = packed;
    const float2 a = unpack(pairs.x), b = unpack(pairs.y), c = unpack(pairs.z), d = unpack(pairs.w);
    values = {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }
}
