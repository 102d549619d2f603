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

constexpr int32_t NOWHERE = -1, MAX_EXPERTS = 1024, MAX_GROUPS = 32;

struct Route {
  int64_t rows, experts, top_k, normalise, tile_tokens, logits_width;
  int64_t shared, groups, top_groups;  // see `Router`. Its scores are sigmoids if it has a bias.
  double scale;
  const float *bias, *expert_scales, *logits;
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
  void select_top_k(const float* own, Assignment* best) const {
    const int32_t routed = experts - shared, chosen = top_k - shared, size = routed / groups;
    auto sigmoid = [&](int32_t expert) { return 1 / (1 + expf(-own[expert])); };
    float keys[MAX_EXPERTS];
    for (int32_t expert = 0; expert < routed; expert++)
      keys[expert] = max(bias ? sigmoid(expert) + bias[expert] : own[expert], -INFINITY);
    const uint32_t kept = top_groups < groups ? select_groups(keys, size) : ~0u;
    for (int32_t expert = 0, seen = 0; expert < routed; expert++) {
      if (!(kept >> expert / size & 1)) continue;
      int32_t at = min(seen++, chosen);
      for (; at && keys[expert] > keys[best[at - 1].expert]; at--)
        if (at < chosen) best[at] = best[at - 1];
      if (at < chosen) best[at] = {expert, NOWHERE, 0};
    }

    auto score = [&](int32_t expert) { return bias ? sigmoid(expert) : expf(own[expert] - own[best[0].expert]); };
    float total = bias && !normalise ? 1 : 1e-20f;  // sigmoids may all be zero
    for (int32_t at = 0; at < (normalise ? chosen : bias ? 0 : routed); at++)
      total += score(normalise ? best[at].expert : at);
    for (Assignment* each = best; each < best + chosen; each++)
      each->weight = score(each->expert) / total * float(scale) * (expert_scales ? expert_scales[each->expert] : 1);
    if (shared) best[chosen] = {routed, NOWHERE, 1};
  }

  // A bit for each of the groups whose two best keys add up to most.
  uint32_t select_groups(const float* keys, int32_t size) const {
    float sums[MAX_GROUPS];
    for (int32_t group = 0; group < groups; group++) {
      float best = -INFINITY, second = -INFINITY;
      for (const float* key = keys + group * size; key < keys + (group + 1) * size; key++)
        second = max(second, min(best, *key)), best = max(best, *key);
      sums[group] = best + second;
    }
    uint32_t kept = 0;
    for (int32_t group = 0; group < groups; group++) {
      int32_t ahead = 0;
      for (int32_t other = 0; other < groups; other++)
        ahead += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
      kept |= uint32_t(ahead < top_groups) << group;
    }
    return kept;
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
