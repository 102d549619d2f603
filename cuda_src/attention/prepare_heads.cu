// Pad heads of 80 or 96 with zeros, to the size that attention takes. Their QK norm must come first, so it is here too.
// Heads of other sizes need no such launch: attention norms them itself.
//
//   qkv     half  [rows][heads + 2 * kv_heads][size]
//   gains   f32   [2][size]   for queries, then keys; or null for no norm
//   out     half  [rows][heads + 2 * kv_heads][stored]   each half of a head is padded, so RoPE's partners stay so
//
// Attention divides scores by sqrt(stored), and queries are scaled here to make that sqrt(size).
//
// Work:  the grid is (rows, runs of WARPS heads), and a warp takes a head.
// Needs: size % 4 == 0.
#include "common/threads.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

KERNEL(THREADS) prepare_heads(const half* qkv, const float* gains, float epsilon, int heads, int kv_heads, int size,
                              int stored, half* out) {
  wait_for_inputs();
  let_next_start();
  const int head = blockIdx.y * WARPS + warp_id(), all_heads = heads + 2 * kv_heads;
  if (head >= all_heads) return;
  const size_t index = size_t(blockIdx.x) * all_heads + head;
  const half2* pairs = reinterpret_cast<const half2*>(qkv + index * size);
  const bool is_query = head < heads, normed = gains && head < heads + kv_heads;

  float squares = 0;
  for (int pair = lane_id(); pair < size / 2; pair += 32) {
    const float2 x = unpack(pairs[pair]);
    squares += x.x * x.x + x.y * x.y;
  }
  squares = warp_reduce(squares, Sum());
  const float scale = (normed ? rsqrtf(squares / size + epsilon) : 1) * (is_query ? sqrtf(float(stored) / size) : 1);

  for (int pair = lane_id(); pair < stored / 2; pair += 32) {
    const int side = pair >= stored / 4, offset = pair - side * stored / 4, from = side * size / 4 + offset;
    float2 x = {0, 0}, gain = {1, 1};
    if (offset < size / 4) {
      x = unpack(pairs[from]);
      if (normed) gain = reinterpret_cast<const float2*>(gains + (is_query ? 0 : size))[from];
    }
    reinterpret_cast<half2*>(out + index * stored)[pair] = pack(x.x * scale * gain.x, x.y * scale * gain.y);
  }
}
