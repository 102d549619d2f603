// The gated RMSNorm of each chunk's reads, whose heads delta_scan had in several blocks. It also writes the spans'
// histories, which delta_prepare has now read. Layouts are in chunks.cuh and delta_net.cuh.
//
// Work: the grid is (value heads, chunks), and a warp takes eight tokens.
#include "delta_net/chunks.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, RUN = CHUNK_TOKENS / WARPS;

KERNEL(THREADS) delta_finish(const Counts* counts, const StateItem* items, const Chunk* chunks, int key_heads,
                             int heads, const half* qkvz, const float* gain, float epsilon, u8* pool, int room,
                             u8* value_rows, half* out) {
  wait_for_inputs();
  let_next_start();
  if (blockIdx.y >= counts->chunks) return;
  const Chunk chunk = chunks[blockIdx.y];
  const HeadSpan span = {items[chunk.item], int(blockIdx.x), key_heads, heads, qkvz, pool};
  ValueRow* rows = reinterpret_cast<ValueRow*>(value_rows) + size_t(span.head) * room + span.item.row;
  const int warp = uniform_warp_id(), first = chunk.first + warp * RUN, stop = chunk.first + chunk.tokens;

  float4 reads[RUN];  // every load goes out before the first store
  uint2 z[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const int token = min(first + i, stop - 1);
    reads[i] = unpack<false>(own(rows[token].values)) * rows[token].read_units[4 * lane_id() / WARP_VALUES];
    z[i] = span.input(GATE, token);
  }
  const float4 gains = own(gain);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < stop) store_output(span, first + i, reads[i], z[i], gains, epsilon, out);
  if (chunk.first == 0 && warp <= VALUE) span.keep_history(warp);
}
