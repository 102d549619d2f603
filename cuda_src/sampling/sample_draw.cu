// Sample each row's token, report it, and store it in the request's slot, where the next step finds it
// without the host. Layouts and the work split are in sampling.cuh.
//
// The Gumbel-max trick: the argmax of score / temperature plus Gumbel noise is a sample from the softmax. The noise is
// a hash (SplitMix64) of the seed, the position and the token, so nothing else in the batch can change it.
// Mirrored in gpu/cpu/noise.py.
//
//   summaries  f32x4  [samples][slices]   the best noisy score and its token
#include "sampling/sampling.cuh"

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;

DEVICE u64 splitmix64(u64 x) {
  x += GOLDEN;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Small `uniform` gives the large noise that lets a rare token win, and small floats are the precise ones.
DEVICE float gumbel(u64 stream, int token) {
  const u32 bits = splitmix64(stream + token * GOLDEN) >> 32;
  const float uniform = fminf((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

KERNEL(THREADS) sample_draw(const Counts* counts, const Row* rows, const int* row_indices,
                            const Settings* slot_settings, int* tokens, int session_len, const float* logits,
                            const float* scores, int stride, int known, const Progress* progress, float4* summaries,
                            u32* counters, Sample* samples) {
  const int sample = blockIdx.y, slices = gridDim.x;
  if (sample >= counts->samples) return;
  const Row row = rows[row_indices[sample]];
  const Settings settings = slot_settings[row.slot];
  const Progress so_far = progress[sample];
  logits += size_t(sample) * stride, scores += size_t(sample) * stride, summaries += sample * slices;

  int token = so_far.best_token;
  if (is_drawn(settings, row, so_far)) {
    const u64 stream = splitmix64(splitmix64(settings.seed) + row.position);
    const float min_p_distance = -logf(settings.min_p);
    Candidate best = no_candidate();
    for_slice(known, [&](int candidate) {
      const float distance = distance_below(so_far.best_score, scores[candidate], settings.temperature);
      if (key_of(distance) <= so_far.cutoff && distance <= min_p_distance)
        best = Better()(best, {gumbel(stream, candidate) - distance, candidate});
    });
    best = block_reduce<THREADS>(best, Better());
    if (threadIdx.x == 0) summaries[blockIdx.x] = {best.value, __int_as_float(best.token), 0, 0};
    if (!last_to_arrive(counters + sample, slices)) return;
    const float4 slice = load_coherent(summaries + (threadIdx.x < slices ? threadIdx.x : 0));
    token = block_reduce<THREADS>(Candidate{slice.x, __float_as_int(slice.y)}, Better()).token;
  } else if (blockIdx.x > 0) {
    return;
  }
  if (threadIdx.x > 0) return;

  // The next step may be enqueued already, so even a failed row leaves a token that can be looked up.
  const bool finite = !isnan(so_far.log_sum);
  const bool allowed = row.position + 1 < settings.prompt_len || so_far.best_score > -infinity();
  if (!finite || !allowed) token = 0;
  int* next = tokens + size_t(row.slot) * session_len + row.position + 1;
  if (row.position + 1 < settings.prompt_len) token = *next;
  else if (row.position + 1 < session_len) *next = token;
  samples[sample].token = !finite ? NOT_FINITE : allowed ? token : NO_TOKEN;
  samples[sample].logprob = logprob_of(logits[token], so_far);
}
