// The gated delta net, token by token. Equations: gpu/delta_net.py. Reference: gpu/cpu/delta_net.py.
//
//   qkvz   float [rows][q and k of each key head, v and z of each value head][HEAD]
//   ab     float [rows][a, b][value heads]
//   pool   State [entries][value heads]
//   out    float [rows][value heads][HEAD]
//
// Work:   a task is one value head of one span. The rows of its matrix do not depend on each other, so LANES of
//         them stay in L1 through a tile of tokens. Every token runs the same instructions, so no cut of a
//         sequence changes its bits.
#pragma once

#include <cmath>

#include "rows.h"
#include "threads.h"

struct StateItem {
  int32_t row, start, tokens, kept, source, slot, snapshot, snapshot_tokens;
};

struct DeltaNet {
  static constexpr int HEAD = 128, TAPS = 4, HISTORY = TAPS - 1, TILE = 32;
  enum Part { QUERY, KEY, VALUE, GATE };
  using Head = float[HEAD];

  struct State {
    Head matrix[HEAD];  // [value][key]
    Head history[HISTORY][3];
  };

  struct alignas(64) Token {
    Head mixed[3], read;
    float alpha, beta;
  };

  int64_t key_heads, heads;
  const int32_t* item_count;
  const StateItem* items;
  const float *qkvz, *ab, *conv, *rates, *dt_bias;
  Norm norm;
  State* pool;
  float* out;

  void run(Threads& threads) const {
    threads.each(*item_count * heads, [&](int64_t task) { run_head(items[task / heads], task % heads); });
  }

  void run_head(const StateItem& item, int64_t head) const {
    const auto state = [&](int entry) { return pool + entry * heads + head; };
    alignas(64) State spare;  // the source's history; and a matrix of zeros, or one with drafts in it
    if (item.source < 0) memset(&spare, 0, sizeof spare);
    else memcpy(spare.history, state(item.source)->history, sizeof spare.history);
    const auto input = [&](int part, int token) -> const float* {
      if (token < 0) return spare.history[HISTORY + token][part];
      return qkvz + (item.row + token) * 2 * (key_heads + heads) * HEAD + column(part, head);
    };
    const auto matrix_after = [&](int done) {
      const int entry = done == 0 ? item.source : done <= item.kept ? item.slot : -1;
      return entry < 0 ? spare.matrix : state(entry)->matrix;
    };

    Token tile[TILE];
    for (int first = 0; first < item.tokens; first += TILE) {
      const int tokens = min(item.tokens - first, TILE);
      for (int part = QUERY; part <= VALUE; part++)
        convolve(conv + column(part, head) * TAPS, part, tile, tokens,
                 [&](int at) { return input(part, first + at); });
      for (int at = 0; at < tokens; at++) set_gates(tile[at], item.row + first + at, head);
      for (int row = 0; row < HEAD; row += LANES)
        for (int at = 0, done = first + 1; at < tokens; at++, done++) {
          Head* rows = matrix_after(done) + row;
          advance(matrix_after(done - 1) + row, rows, row, tile[at], done == 1 && row + LANES < HEAD);
          if (done == item.snapshot_tokens)
            memcpy(state(item.snapshot)->matrix + row, rows, LANES * sizeof(Head));
        }
      for (int at = 0; at < tokens; at++) {
        float* gated = out + ((item.row + first + at) * heads + head) * HEAD;
        norm.of(tile[at].read, HEAD).copy(0, HEAD, gated);
        const float* z = input(GATE, first + at);
        for (int i = 0; i < HEAD; i += LANES) put(gated + i, floats(gated + i) * silu(floats(z + i)));
      }
    }
    const auto keep_history = [&](int entry, int done) {
      for (int i = 0; i < HISTORY * 3; i++)
        memcpy(state(entry)->history[i / 3][i % 3], input(i % 3, done - HISTORY + i / 3), sizeof(Head));
    };
    keep_history(item.slot, item.kept);
    if (item.snapshot_tokens) keep_history(item.snapshot, item.snapshot_tokens);
  }

  int64_t column(int part, int64_t head) const {
    if (part < VALUE) return (part * key_heads + head * key_heads / heads) * HEAD;
    return (2 * key_heads + (part - VALUE) * heads + head) * HEAD;
  }

  static INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

  // One part of a tile's tokens, up to unit vectors. The queries take the read's 1 / sqrt(HEAD) too.
  template <class Inputs>
  static void convolve(const float* weights, int part, Token* tile, int tokens, Inputs input) {
    alignas(64) Head taps[TAPS];
    for (int i = 0; i < HEAD; i++)
      UNROLL for (int tap = 0; tap < TAPS; tap++) taps[tap][i] = weights[i * TAPS + tap];
    for (int at = 0; at < tokens; at++) {
      const float* window[TAPS] = {input(at - 3), input(at - 2), input(at - 1), input(at)};
      float* mixed = tile[at].mixed[part];
      Floats squares = {};
      for (int i = 0; i < HEAD; i += LANES) {
        Floats x = {};
        UNROLL for (int tap = 0; tap < TAPS; tap++) x = fma(floats(taps[tap] + i), floats(window[tap] + i), x);
        put(mixed + i, x = silu(x));
        squares = fma(x, x, squares);
      }
      if (part == VALUE) continue;
      const float scale = 1 / sqrtf((sum_of(squares) + 1e-6f) * (part == QUERY ? HEAD : 1));
      for (int i = 0; i < HEAD; i += LANES) put(mixed + i, floats(mixed + i) * scale);
    }
  }

  void set_gates(Token& token, int64_t row, int64_t head) const {
    const float* a = ab + row * 2 * heads + head;
    const float x = *a + dt_bias[head], decay = rates[head] * (x > 20 ? x : log1pf(expf(x)));
    token.alpha = decay > 40 ? 0 : expf(-decay);  // a smaller one would only make subnormals, which are slow
    token.beta = 1 / (1 + expf(-a[heads]));
  }

  // LANES rows of the matrix, from row `first`, through one token. With `ahead` it prefetches the next ones.
  static void advance(const Head* before, Head* after, int first, Token& token, bool ahead) {
    const float *q = token.mixed[QUERY], *k = token.mixed[KEY];
    Floats held[LANES] = {}, read[LANES] = {}, alpha = splat(token.alpha);
    for (int i = 0; i < HEAD; i += LANES)
      UNROLL for (int row = 0; row < LANES; row++)
        held[row] = fma(floats(before[row] + i), floats(k + i), held[row]);
    float deltas[LANES];
    put(deltas, (floats(token.mixed[VALUE] + first) - alpha * fold<LANES>(held)) * token.beta);
    for (int i = 0; i < HEAD; i += LANES) {
      for (int at = 0; ahead && at < LANES * LANES; at += 16)
        __builtin_prefetch((const float*)(before + LANES) + i * LANES + at);
      const Floats key = floats(k + i), query = floats(q + i);
      UNROLL for (int row = 0; row < LANES; row++) {
        const Floats s = fma(splat(deltas[row]), key, alpha * floats(before[row] + i));
        put(after[row] + i, s);
        read[row] = fma(s, query, read[row]);
      }
    }
    put(token.read + first, fold<LANES>(read));
  }
};
