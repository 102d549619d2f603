// Top-k routing, and the weighted sum of the experts' outputs. Layouts: gpu/routing.py.
// Reference: gpu/cpu/experts.py.
#pragma once

#include <cmath>

#include "threads.h"

struct Assignment {
  int32_t expert, sorted_row;
  float weight;
};

struct ExpertTile {
  int32_t expert, first, tokens, total;
};

constexpr int32_t NOWHERE = -1;

struct Route {
  int64_t rows, experts, top_k, normalise, tile_tokens, logits_width;
  const float* logits;
  const int32_t* live_rows;  // null if none is padding
  Assignment* assignments;
  int32_t* sources;
  ExpertTile* expert_tiles;
  int32_t* next_row;  // room for a number for each expert

  void run(Threads& threads) const {
    const int64_t live = (live_rows ? *live_rows : rows) * top_k;
    threads.each(live / top_k,
                 [&](int64_t row) { select_top_k(logits + row * logits_width, assignments + row * top_k); });
    for (int64_t at = live; at < rows * top_k; at++) assignments[at] = {0, NOWHERE, 0}, sources[at] = NOWHERE;

    // A counting sort by expert.
    memset(next_row, 0, experts * sizeof(int32_t));
    for (int64_t at = 0; at < live; at++) next_row[assignments[at].expert]++;
    int32_t total = 0, size = tile_tokens;
    expert_tiles[0] = {};
    for (int32_t expert = 0, first = 0; expert < experts; expert++) {
      int32_t stop = first + next_row[expert];
      for (int32_t at = first; at < stop; at += size)
        expert_tiles[total++] = {expert, at, min(size, stop - at), 0};
      next_row[expert] = first;
      first = stop;
    }
    for (int32_t at = 0; at < total; at++) expert_tiles[at].total = total;
    for (int64_t at = 0; at < live; at++) {
      assignments[at].sorted_row = next_row[assignments[at].expert]++;
      sources[assignments[at].sorted_row] = at / top_k;
    }
  }

  // An insertion sort that keeps the best. A tie goes to the first expert, and NaN loses to any number.
  void select_top_k(const float* scores, Assignment* best) const {
    auto rank = [&](int32_t expert) { return max(scores[expert], -INFINITY); };
    for (int32_t expert = 0; expert < experts; expert++) {
      int64_t at = min<int64_t>(expert, top_k);
      for (; at && rank(expert) > rank(best[at - 1].expert); at--)
        if (at < top_k) best[at] = best[at - 1];
      if (at < top_k) best[at] = {expert, NOWHERE, 0};
    }
    float top = scores[best[0].expert], total = 0;
    for (int64_t at = 0; at < (normalise ? top_k : experts); at++)
      total += expf(scores[normalise ? best[at].expert : at] - top);
    for (int64_t at = 0; at < top_k; at++) best[at].weight = expf(scores[best[at].expert] - top) / total;
  }
};

struct Combine {
  int64_t rows, top_k, hidden, adds;
  const float* outputs;
  const Assignment* assignments;
  float* out;
  const float *shared, *logits;  // null with no shared expert. Its logit follows the routed experts'.
  int64_t logits_width, experts;

  void run(Threads& threads) const {
    threads.each(rows, [&](int64_t row) {
      float* own = out + row * hidden;
      if (!adds) memset(own, 0, hidden * sizeof(float));
      for (int64_t each = 0; each < top_k; each++) {
        const Assignment assignment = assignments[row * top_k + each];
        for (int64_t at = 0; assignment.sorted_row != NOWHERE && at < hidden; at++)
          own[at] += assignment.weight * outputs[assignment.sorted_row * hidden + at];
      }
      if (!shared || assignments[row * top_k].sorted_row == NOWHERE) return;
      const float weight = 1 / (1 + expf(-logits[row * logits_width + experts]));
      for (int64_t at = 0; at < hidden; at++) own[at] += weight * shared[row * hidden + at];
    });
  }
};
