// Each row's token, for rank 0 to send to the others. Only rank 0 samples, so only its table is current.
//
//   tokens  i32  [slots][session_len]
//   out     i32  [rows]
#include "common/batch.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) ranks_tokens(const Counts* counts, const Row* rows, const int* drafts, const int* tokens,
                             int session_len, int* out) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= counts->rows) return;
  const int draft = draft_of(counts, drafts, index);
  out[index] = draft >= 0 ? draft : tokens[size_t(rows[index].slot) * session_len + rows[index].position];
}
