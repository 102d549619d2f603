// Verify a step's drafts, once it is sampled. A span's samples count up to the first that differs from the draft which
// the next row read. The later ones become REJECTED, and their number is kept for the next step (rewind.cu).
//
//   read      i32  [rows]    each row's token, as it was before sampling wrote over the drafts
//   rejected  i32  [slots]   0 for a slot that had no drafts
//
// Work: one block, with a thread for each span. Reference: gpu/cpu/speculation.py.
#include "sampling/sampling.cuh"

constexpr int REJECTED = -3;  // no row reads it, so all that follow one are rejected too

KERNEL(THREADS) accept(const Counts* counts, const Row* rows, const int* row_indices, const int* read, Sample* samples,
                       int slots, int* rejected) {
  for (int slot = threadIdx.x; slot < slots; slot += THREADS) rejected[slot] = 0;
  __syncthreads();
  const int count = counts->samples;
  const auto slot_of = [&](int sample) { return rows[row_indices[sample]].slot; };
  for (int first = threadIdx.x; first < count; first += THREADS) {
    const int slot = slot_of(first);
    if (first > 0 && slot_of(first - 1) == slot) continue;
    int wrong = 0;
#pragma unroll 1
    for (int sample = first + 1; sample < count && slot_of(sample) == slot; ++sample)
      if (samples[sample - 1].token != read[row_indices[sample]]) samples[sample].token = REJECTED, ++wrong;
    rejected[slot] = wrong;
  }
}
