// Norm and rotate the step's keys, and store them and its values in their pages. Layouts are in kv_cache.cuh.
// Only a step with longer spans needs it: decode attention appends its own token.
//
// Work: a block for each row.
#include "attention/kv_cache.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS) kv_append(const Counts* counts, const Row* rows, const int* pages, int slot_pages, const half* qkv,
                          const float* gains, float epsilon, int gain_rows, const float* rope, const int* rope_starts,
                          int heads, int kv_heads, int row_heads, u8* pool, const float* scales, const fp16* centres) {
  wait_for_inputs();
  let_next_start();
  if (blockIdx.x >= counts->rows) return;
  const Row row = rows[blockIdx.x];
  rope = slot_rope(rope, rope_starts, row.slot);
  const half* projected = qkv + size_t(blockIdx.x) * row_heads * SIZE;
  const int* own_pages = pages + row.slot * slot_pages;
  for (int first = warp_id() * 32 / APPEND_THREADS; first < kv_heads; first += THREADS / APPEND_THREADS) {
    const int kv_head = first + lane_id() / APPEND_THREADS;
    const KvHead kv = {pool, scales, centres, own_pages, min(kv_head, kv_heads - 1), kv_heads, slot_pages};
    append(kv, projected, heads, row_heads, {gains, epsilon, gain_rows}, rope, row.position, kv_head < kv_heads);
  }
}
