// scores = logits with penalties, biases and masks, and for each row the best score and the denominator of the
// logits' softmax. Layouts and the work split are in sampling.cuh.
//
// Penalties keep no state: a block counts, afresh, the request's tokens that fall in its slice.
//
//   biases     Bias   [slots]
//   mask_of    i32    [samples]           the index of each sample's mask, or -1; null if there are never any
//   masks      i32    [][vocab / 32 + 1]  a set bit allows its token
//   summaries  f32x4  [samples][slices]   greatest logit, sum under it, best score, its token
#include "sampling/sampling.cuh"

constexpr u32 IN_PROMPT = 1u << 31;  // the rest of a count is the times in the answer

DEVICE void count_tokens(u32* seen, const int* tokens, int length, int prompt_len) {
  for (int i = threadIdx.x; i < SLICE; i += THREADS) seen[i] = 0;
  __syncthreads();
#pragma unroll 4
  for (int position = threadIdx.x; position < length; position += THREADS) {
    const u32 index = tokens[position] - blockIdx.x * SLICE;
    if (index >= SLICE) continue;
    if (position < prompt_len) atomicOr(seen + index, IN_PROMPT);
    else atomicAdd(seen + index, 1);
  }
  __syncthreads();
}

DEVICE float penalised(float logit, u32 seen, const Settings& settings) {
  if (!seen) return logit;
  const u32 times = seen & ~IN_PROMPT;
  float score = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  if (times) score -= settings.presence_penalty + settings.frequency_penalty * times;
  return fminf(fmaxf(score, -1e30f), 1e30f);
}

// Apply the request's logit biases, bans and grammar mask to the slice, and find this thread's best again. Few rows
// need it, so it is kept out of the usual pass. A draft model may lack a token that the request names.
DEVICE Candidate constrain(float* scores, int known, const Bias& bias, int biases, int banned, const int* mask) {
  const auto is_own = [&](int token) { return token / SLICE == blockIdx.x && token < known; };
  __syncthreads();
  for (int i = threadIdx.x; i < biases; i += THREADS)
    if (const int token = bias.tokens[i]; is_own(token)) scores[token] += bias.values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < banned; i += THREADS)
    if (const int token = bias.banned[i]; is_own(token)) scores[token] = -infinity();
  __syncthreads();
  Candidate best = no_candidate();
  for_slice(known, [&](int token) {
    if (mask && !(mask[token / 32] >> token % 32 & 1)) scores[token] = -infinity();
    else best = Better()(best, {scores[token], token});
  });
  return best;
}

KERNEL(THREADS) sample_score(const Counts* counts, const Row* rows, const int* row_indices,
                             const Settings* slot_settings, const int* tokens, int session_len, const float* logits,
                             int stride, int vocab, int known, const void* biases, const int* mask_of, const int* masks,
                             float* scores, float4* summaries, u32* counters, Progress* progress) {
  __shared__ u32 seen[SLICE];
  const int sample = blockIdx.y, slices = gridDim.x;
  if (sample >= counts->samples) return;
  const int mask = mask_of ? mask_of[sample] : -1;
  const Row row = rows[row_indices[sample]];
  const Settings settings = slot_settings[row.slot];
  logits += size_t(sample) * stride, scores += size_t(sample) * stride, summaries += sample * slices;

  const bool has_penalties =
      settings.repetition_penalty != 1 || settings.presence_penalty != 0 || settings.frequency_penalty != 0;
  if (has_penalties) count_tokens(seen, tokens + size_t(row.slot) * session_len, row.position + 1, settings.prompt_len);

  float max_logit = -infinity(), sum = 0;
  Candidate best = no_candidate();
  for_slice(vocab, [&](int token) { max_logit = fmaxf(max_logit, logits[token]); });
  max_logit = block_reduce<THREADS>(max_logit, Max());
  for_slice(vocab, [&](int token) {
    const float logit = logits[token];
    sum += expf(logit - max_logit) + logit * 0;  // the product is NaN unless the logit is finite
    const float score = has_penalties ? penalised(logit, seen[token % SLICE], settings) : logit;
    scores[token] = score;
    if (token < known) best = Better()(best, {score, token});
  });
  const int banned = row.position + 1 - settings.prompt_len < settings.min_tokens ? settings.banned : 0;
  if (settings.biases || banned || mask >= 0)
    best = constrain(scores, known, static_cast<const Bias*>(biases)[row.slot], settings.biases, banned,
                     mask < 0 ? nullptr : masks + size_t(mask) * (vocab / 32 + 1));
  sum = block_reduce<THREADS>(sum, Sum());
  best = block_reduce<THREADS>(best, Better());
  if (threadIdx.x == 0) summaries[blockIdx.x] = {max_logit, sum, best.value, __int_as_float(best.token)};
  if (!last_to_arrive(counters + sample, slices)) return;

  const bool has_slice = threadIdx.x < slices;
  const float4 slice = load_coherent(summaries + (has_slice ? threadIdx.x : 0));
  max_logit = block_reduce<THREADS>(slice.x, Max());
  sum = block_reduce<THREADS>(has_slice ? slice.y * expf(slice.x - max_logit) : 0, Sum());
  best = block_reduce<THREADS>(Candidate{slice.z, __float_as_int(slice.w)}, Better());
  if (threadIdx.x == 0) progress[sample] = {best.value, best.token, max_logit, logf(sum), KEYS - 1};
}
