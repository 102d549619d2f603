// Routing tokens to experts, and weighing what they give. Layouts: gpu/routing.py. Reference:
// gpu/cpu/experts.py.
#pragma once

#include <cmath>

#include "threads.h"

struct Visit {
  int32_t expert, place;
  float share;
};

struct Bundle {
  int32_t expert, first, tokens, total;
};

constexpr int32_t NOWHERE = -1;

struct Route {
  int64_t rows, experts, chosen, normalise, bundle_tokens, logits_width;
  const float* logits;
  const int32_t* live_rows;  // null if none is padding
  Visit* visits;
  int32_t* sources;
  Bundle* bundles;
  int32_t* next_place;  // room for a number for each expert

  void run(Threads& threads) const {
    const int64_t live = (live_rows ? *live_rows : rows) * chosen;
    threads.each(live / chosen,
                 [&](int64_t row) { choose(logits + row * logits_width, visits + row * chosen); });
    for (int64_t at = live; at < rows * chosen; at++) visits[at] = {0, NOWHERE, 0}, sources[at] = NOWHERE;

    // A counting sort by expert.
    memset(next_place, 0, experts * sizeof(int32_t));
    for (int64_t at = 0; at < live; at++) next_place[visits[at].expert]++;
    int32_t total = 0, size = bundle_tokens;
    bundles[0] = {};
    for (int32_t expert = 0, first = 0; expert < experts; expert++) {
      int32_t stop = first + next_place[expert];
      for (int32_t at = first; at < stop; at += size)
        bundles[total++] = {expert, at, min(size, stop - at), 0};
      next_place[expert] = first;
      first = stop;
    }
    for (int32_t at = 0; at < total; at++) bundles[at].total = total;
    for (int64_t at = 0; at < live; at++) {
      visits[at].place = next_place[visits[at].expert]++;
      sources[visits[at].place] = at / chosen;
    }
  }

  // An insertion sort that keeps the best. A tie goes to the first expert, and NaN loses to any number.
  void choose(const float* scores, Visit* best) const {
    auto rank = [&](int32_t expert) { return max(scores[expert], -INFINITY); };
    for (int32_t expert = 0; expert < experts; expert++) {
      int64_t at = min<int64_t>(expert, chosen);
      for (; at && rank(expert) > rank(best[at - 1].expert); at--)
        if (at < chosen) best[at] = best[at - 1];
      if (at < chosen) best[at] = {expert, NOWHERE, 0};
    }
    float top = scores[best[0].expert], total = 0;
    for (int64_t at = 0; at < (normalise ? chosen : experts); at++)
      total += expf(scores[normalise ? best[at].expert : at] - top);
    for (int64_t at = 0; at < chosen; at++) best[at].share = expf(scores[best[at].expert] - top) / total;
  }
};

struct Combine {
  int64_t rows, chosen, hidden, adds;
  const float* outputs;
  const Visit* visits;
  float* out;

  void run(Threads& threads) const {
    threads.each(rows, [&](int64_t row) {
      float* own = out + row * hidden;
      if (!adds) memset(own, 0, hidden * sizeof(float));
      for (int64_t each = 0; each < chosen; each++) {
        const Visit visit = visits[row * chosen + each];
        for (int64_t at = 0; visit.place != NOWHERE && at < hidden; at++)
          own[at] += visit.share * outputs[visit.place * hidden + at];
      }
    });
  }
};
