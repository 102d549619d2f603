// What the sampling kernels share. They run in this order, and none of them sorts:
//
//   sample_score    penalties, biases and masks, the best score, and the softmax's denominator
//   sample_cutoff   top-k and top-p, as a bound on a token's distance below the best    (only if a row asks)
//   sample_top      the likeliest tokens                                                (only if a row asks)
//   sample_draw     the token, into the request's slot and out to the host
//
//   logits, scores  f32  [samples][stride]   the first `vocab` are real, and the first `known` may be sampled
//
// Work: the grid is (slices of the vocabulary, samples), and a row's last block to finish merges its slices.
// Mirrored in gpu/tables.py, gpu/sampling.py and gpu/cuda/sampling.py.
#pragma once
#include "common/batch.cuh"
#include "common/threads.cuh"

constexpr int THREADS = 256, SLICE = 4096;
constexpr int MAX_TOP_LOGPROBS = 20, MAX_BIASES = 1024, MAX_BANNED = 256;
constexpr int NOT_FINITE = -1, NO_TOKEN = -2;

struct Settings {  // for each slot
  u64 seed;
  float repetition_penalty, presence_penalty, frequency_penalty, temperature, top_p, min_p;
  int top_k, top_logprobs, prompt_len;
  int biases, banned, min_tokens;  // how much of the slot's Bias is live, and the answer's length that ends the ban
};

struct Bias {  // for each slot
  int tokens[MAX_BIASES];
  float values[MAX_BIASES];
  int banned[MAX_BANNED];
};

struct Sample {
  int token;
  float logprob;
  int top_tokens[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

struct Progress {  // for each sample, from one kernel to the next
  float best_score;  // a token that is not allowed scores minus infinity, and so does this if none is
  int best_token;
  float max_logit, log_sum;  // logprob = logit - max_logit - log_sum, and log_sum is NaN if a logit is not finite
  int cutoff;                // the greatest key that may be drawn
  int coarse_bin;            // where the cutoff being sought lies,
  float still_wanted;        // and how much weight it must take in from that bin
};

// A key is a token's distance below the best, after temperature, in fixed point. Tokens 32 or more below
// have odds under 2e-14 each, and are never drawn. Tokens with equal keys pass or fail a filter together.
constexpr int KEY_ONE = 1 << 17, KEYS = 32 * KEY_ONE;

DEVICE float distance_below(float best, float score, float temperature) { return (best - score) / temperature; }
DEVICE int key_of(float distance) { return int(fminf(distance * KEY_ONE, KEYS)); }

// Whether a token is sampled at random. Inside the prompt the next token is given.
DEVICE bool is_drawn(const Settings& settings, Row row, const Progress& progress) {
  return row.position + 1 >= settings.prompt_len && settings.temperature > 0 && !isnan(progress.log_sum) &&
         progress.best_score > -infinity();
}

DEVICE float logprob_of(float logit, const Progress& progress) { return logit - progress.max_logit - progress.log_sum; }

struct Candidate {
  float value;
  int token;

  // A total order: of equal values the lower id wins, as in NumPy's argmax.
  DEVICE bool beats(Candidate other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

DEVICE Candidate no_candidate() { return {-infinity(), 0x7fffffff}; }
DEVICE Candidate shuffle_xor(Candidate c, int mask) { return {shuffle_xor(c.value, mask), shuffle_xor(c.token, mask)}; }
struct Better { DEVICE Candidate operator()(Candidate a, Candidate b) const { return b.beats(a) ? b : a; } };

// Call body(token) for this thread's part of the block's slice, among the first `count` tokens.
template <class Body>
DEVICE void for_slice(int count, Body body) {
  const int stop = min(count, int(blockIdx.x + 1) * SLICE);
#pragma unroll 4
  for (int token = blockIdx.x * SLICE + threadIdx.x; token < stop; token += THREADS) body(token);
}
