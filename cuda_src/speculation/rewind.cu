// The host planned this batch as if the last step's drafts were all accepted. Take back those that were not.
//
//   rejected  i32  [slots]   from accept.cu
//   counts, decode_items, prefill_items   of one shape of attention. Only the first shape's launch is given `rows`.
//
// A span moves back as a whole. If `padded`, it stays, and its samples and the end of its recurrent state move: the
// rows after those are padding. Either way the items keep their pages, which the host chose to cover every outcome.
//
// Work:    one block. Reference: gpu/cpu/speculation.py.
// Overlap: later kernels read items before their wait. So the next kernel must wait before it lets another start.
#include "common/batch.cuh"

constexpr int THREADS = 256;

template <class Body>
DEVICE void for_each(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) body(i);
}

KERNEL(THREADS) rewind(const Counts* counts, const int* rejected, int padded, Row* rows, int* row_indices,
                       DecodeItem* decode_items, PrefillItem* prefill_items, StateItem* states) {
  if (padded) {
    for_each(counts->samples, [&](int i) { row_indices[i] -= rejected[rows[row_indices[i]].slot]; });
    for_each(counts->recurrent_items, [&](int i) { states[i].kept -= rejected[states[i].slot]; });
    return;
  }
  for_each(rows ? counts->rows : 0, [&](int i) { rows[i].position -= rejected[rows[i].slot]; });
  for_each(counts->decode_items, [&](int i) { decode_items[i].position -= rejected[decode_items[i].slot]; });
  for_each(counts->prefill_items, [&](int i) { prefill_items[i].start -= rejected[prefill_items[i].slot]; });
}
