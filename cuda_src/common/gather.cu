// Begin a step: look up each row's token, set its residual to that token's embedding, and enter the
// step's new pages in the page table.
//
//   tokens     i32  [slots][session_len]   the sampler of the step before may have written the newest
//   drafts     i32  [counts->drafts]       they go into `tokens` too, where the penalties count them
//   given      i32  [rows]                 the rows' tokens, or null to look them up
//   embedding  16-bit records (records.cuh) from token `first` on, so that a tied output head is the same memory
//   residual   f32  [rows][hidden]         zeros for a token outside [own_start, own_stop), which another rank has
//
// Work: a block for each row. A step never has more new pages than rows.
#include "common/batch.cuh"
#include "gemm/records.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) gather(const Counts* counts, const Row* rows, const PageWrite* page_writes, const int* drafts,
                       int* tokens, int session_len, const int* given, const u8* embedding, int first, int own_start,
                       int own_stop, int hidden, int* pages, float* residual) {
  const int index = blockIdx.x;
  wait_for_inputs();
  let_next_start();
  if (index >= counts->rows) return;
  if (index < counts->page_writes && threadIdx.x == 0) pages[page_writes[index].index] = page_writes[index].page;

  const Row row = rows[index];
  int* held = tokens + size_t(row.slot) * session_len + row.position;
  const int draft = draft_of(counts, drafts, index);
  if (draft >= 0 && threadIdx.x == 0) *held = draft;
  const int token = given ? given[index] : draft >= 0 ? draft : *held;
  const bool own = token >= own_start && token < own_stop;
  const half2* table = reinterpret_cast<const half2*>(embedding);
  float2* out = reinterpret_cast<float2*>(residual + size_t(index) * hidden);
#pragma unroll 4
  for (int pair = threadIdx.x; pair < hidden / 2; pair += THREADS)
    out[pair] = unpack(own ? table[dense_index(token - first, 2 * pair, hidden)] : 0);
}
