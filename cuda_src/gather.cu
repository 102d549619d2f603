// Begin a step: look up each row's token, set its residual to that token's embedding, and enter the
// step's new pages in the page table.
//
//   tokens     i32  [slots][session_len]   the sampler of the step before may have written the newest
//   embedding  16-bit records (records.cuh), so that a tied output head is the same memory
//   residual   f32  [rows][hidden]
//
// Work: a block for each row. A step never has more new pages than rows.
#include "batch.cuh"
#include "records.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) gather(const Counts* counts, const Row* rows, const PageWrite* page_writes, const int* tokens,
                       int session_len, const u8* embedding, int hidden, int* pages, float* residual) {
  const int index = blockIdx.x;
  if (index >= counts->rows) return;
  if (index < counts->page_writes && threadIdx.x == 0) pages[page_writes[index].index] = page_writes[index].page;

  const Row row = rows[index];
  const int token = tokens[size_t(row.slot) * session_len + row.position];
  float2* out = reinterpret_cast<float2*>(residual + size_t(index) * hidden);
#pragma unroll 4
  for (int pair = threadIdx.x; pair < hidden / 2; pair += THREADS)
    out[pair] = unpack(reinterpret_cast<const half2*>(embedding)[dense_index(token, 2 * pair, hidden)]);
}
