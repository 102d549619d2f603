// Before wide_attention.cu: norm and rotate the step's queries and keys, store its keys and values in their pages, and
// leave its queries in `out`, in the cache's basis. Bound by latency. Layouts are in wide.cuh and kv_cache.cuh.
//
//   queries    half  [rows][query_width]    a row starts with its heads
//   projected  half  [rows][width]          a row has keys from `first_key`, and values from `first_value`, perhaps
//                                           the same. With LATENT, it has a latent there, and then the key to turn.
//   gains      f32   [normed][HEAD]         of queries, keys and values, as far as they are normed; or of the latent
//   rope       f32   [positions][pairs][2]  later pairs do not turn
//
// Work:  the grid is (rows, heads / WARPS), with a warp for each query head, and then for the `stored` keys and values.
// Needs: pairs % 8 == 0.
#include "attention/kv_cache.cuh"
#include "attention/wide.cuh"

KERNEL(THREADS) wide_prepare(const Counts* counts, const Row* rows, const int* pages, int slot_pages,
                             const half* queries, int query_width, const half* projected, int width, int first_key,
                             int first_value, const float* gains, int normed, float epsilon, const float* rope,
                             const int* rope_starts, int pairs, int adjacent, int heads, int kv_heads, int stored,
                             u8* pool, const float* scales, const fp16* centres, half* out) {
  wait_for_inputs();
  let_next_start();
  const int head = blockIdx.y * WARPS + uniform_warp_id(), part = lane_id();
  if (blockIdx.x >= counts->rows || head >= heads + stored) return;
  const Row row = rows[blockIdx.x];
  const int role = head < heads ? QUERY : LATENT || head >= heads + kv_heads ? VALUE : KEY;
  const int kv_head = role == QUERY ? head / (heads / kv_heads) : (head - heads) % kv_heads;
  const KvHead kv = {pool, scales, centres, pages + row.slot * slot_pages, kv_head, kv_heads, slot_pages};
  const half* source = role == QUERY ? queries + size_t(blockIdx.x) * query_width + head * HEAD
                                     : projected + size_t(blockIdx.x) * width + kv_head * HEAD +
                                           (role == KEY ? first_key : first_value);
  const float* turns = rope_row(rope, pairs, rope_starts, row.slot, row.position);

  Slice x = load_slice(source, part);
  const int gain = LATENT ? role == QUERY : (role + 1) % 3;  // the row of `gains`
  if (gain < normed) x = HeadNorm{gains, epsilon}.normed(x, gains + gain * HEAD, part);
  if (!LATENT && role != VALUE && 8 * part < pairs) x = rotate(x, turns, 0, part);
  to_cache_basis(x, kv, role, part);

  if (role == QUERY) {
    half2* words = reinterpret_cast<half2*>(out + (size_t(blockIdx.x) * heads + head) * HEAD);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[prepared_word(i / 4 * HEAD / 4 + 4 * part + i % 4)] = pack<TILE_BF16>(x.at[2 * i], x.at[2 * i + 1]);
    return;
  }
  store_token(kv, x, LATENT ? 0 : role, row.position, part, true);
  if constexpr (LATENT) {
    u8* keys = kv.record(row.position / PAGE_TOKENS, RECORD_BYTES) + RECORD_BYTES - TURNED_BYTES;
    reinterpret_cast<half2*>(keys)[row.position % PAGE_TOKENS * TURNED / 2 + part] =
        turned_pair(source + HEAD, part, adjacent, turns);
  }
}
