// Rotate the step's keys, and store them and its values in their pages. Layouts are in kv_cache.cuh.
// Only a step with longer spans needs it: decode attention appends its own token.
//
// Work: a block for each row.
#include "kv_cache.cuh"

constexpr int THREADS = 64;

KERNEL(THREADS) kv_append(const Counts* counts, const Row* rows, const int* pages, int slot_pages, const half* qkv,
                          const float* rope, int heads, int kv_heads, half* cache) {
  if (blockIdx.x >= counts->rows) return;
  const Row row = rows[blockIdx.x];
  const int page = pages[row.slot * slot_pages + row.position / PAGE_TOKENS];
  const half* keys = qkv + (size_t(blockIdx.x) * (heads + 2 * kv_heads) + heads) * HEAD;
  for (int kv_head = threadIdx.x / ROPE_THREADS; kv_head < kv_heads; kv_head += THREADS / ROPE_THREADS)
    append_head(page_keys(cache, page, kv_head, kv_heads), keys + kv_head * HEAD, kv_heads, rope, row.position,
                threadIdx.x % ROPE_THREADS);
}
