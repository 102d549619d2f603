// Report each row's likeliest tokens, best first. Layouts are in sampling.cuh.
//
// Work: a block for each sample. Every thread keeps the best of its own tokens. A round reports the best of
//       those, and then the whole block looks through the winning thread's tokens for its next best.
#include "sampling/sampling.cuh"

constexpr int TOP_THREADS = 512;

KERNEL(TOP_THREADS) sample_top(const Counts* counts, const Row* rows, const int* row_indices,
                               const Settings* slot_settings, const float* logits, int stride, int known,
                               const Progress* progress, Sample* samples) {
  const int sample = blockIdx.x;
  if (sample >= counts->samples) return;
  const int wanted = slot_settings[rows[row_indices[sample]].slot].top_logprobs;
  const Progress so_far = progress[sample];
  if (wanted == 0 || isnan(so_far.log_sum)) return;
  logits += size_t(sample) * stride;

  Candidate own = no_candidate();
#pragma unroll 8
  for (int token = threadIdx.x; token < known; token += TOP_THREADS) own = Better()(own, {logits[token], token});

  for (int rank = 0; rank < min(wanted, known); ++rank) {
    const Candidate winner = block_reduce<TOP_THREADS>(own, Better());
    if (threadIdx.x == 0) {
      samples[sample].top_tokens[rank] = winner.token;
      samples[sample].top_logprobs[rank] = logprob_of(winner.value, so_far);
    }
    const int owner = winner.token % TOP_THREADS;
    Candidate next = no_candidate();
    for (int token = owner + threadIdx.x * TOP_THREADS; token < known; token += TOP_THREADS * TOP_THREADS)
      if (winner.beats({logits[token], token})) next = Better()(next, {logits[token], token});
    next = block_reduce<TOP_THREADS>(next, Better());
    if (threadIdx.x == owner) own = next;
  }
}
