// A few queries' attention over one page, by the online softmax of Milakov and Gimelshein (2018).
//
// The queries share each load of a key or a value. A token that one of them may not see gets a weight of
// exactly 0 from it, so its bits are those that it would have alone.
#pragma once

#include "kv_packed.h"

constexpr int MAX_QUERIES = REGISTERS == 32 ? 4 : 3;  // each has four vectors of sums

struct Query {
  float q[MAX_HEAD_SIZE];
  float mixed[MAX_HEAD_SIZE];  // the values so far, weighted
  float weights[PAGE_TOKENS];   // of the present page: scores, and then e^(score - top)
  Floats totals;                // of all the weights so far
  float top;                    // the highest score so far
  int from, to;                 // the tokens of the present page that it sees

  void softmax(int first, int stop, int size) {
    Floats tops = splat(top);
    for (int token = first; token < stop; token += LANES) {
      Ints tokens = lane_numbers() + token;
      put(weights + token, ((tokens >= from) & (tokens < to)) ? floats(weights + token) : splat(-INFINITY));
      tops = max(tops, floats(weights + token));
    }
    if (float higher = max_of(tops); higher > top) {
      Floats decay = exp(splat(top - higher));
      for (int at = 0; at < size; at += LANES) put(mixed + at, floats(mixed + at) * decay);
      totals *= decay;
      top = higher;
    }
    for (int token = first; token < stop; token += LANES) {
      put(weights + token, exp(floats(weights + token) - top));
      totals += floats(weights + token);
    }
  }
};

// A page's keys or values, [PAGE_TOKENS][size]. Tokens that no query sees may hold anything.
struct PageHalf {
  const void* values;
  int64_t size;
  const uint8_t* upcoming;  // what is read next: pages lie apart, so the processor cannot guess it
  int64_t upcoming_bytes;   // for each token, or 0

  INLINE void prefetch(int first, int tokens) const {
    for (int at = 0; at < tokens * upcoming_bytes; at += 64)
      __builtin_prefetch(upcoming + first * upcoming_bytes + at);
  }
};

#define EACH_OF(count, query, each) \
  UNROLL for (int each = 0; each < count; each++) UNROLL for (int query = 0; query < COUNT; query++)

template <class T, int COUNT>
void score(Query* queries, const PageHalf keys) {
  const int first = queries[0].from / LANES * LANES, stop = queries[COUNT - 1].to;
  for (int token = first; token < stop; token += LANES) {
    Floats fours[COUNT][LANES / 4];  // four keys' products, each spread over a quarter of the lanes
    for (int four = 0; four < LANES / 4; four++) {
      const T* own = (const T*)keys.values + (token + 4 * four) * keys.size;
      keys.prefetch(token + 4 * four, 4);
      Floats sums[COUNT][4] = {};
      for (int at = 0; at < keys.size; at += LANES)
        EACH_OF(4, query, key) {
          sums[query][key] =
              fma(floats(queries[query].q + at), floats(own + key * keys.size + at), sums[query][key]);
        }
      UNROLL for (int query = 0; query < COUNT; query++) fours[query][four] = fold<4>(sums[query]);
    }
    for (int query = 0; query < COUNT; query++)
      put(queries[query].weights + token, fold<LANES / 4>(fours[query]));
  }
  for (int query = 0; query < COUNT; query++) queries[query].softmax(first, stop, keys.size);
}

// The channels from `at` on, VECTORS at a time for as long as so many are left.
template <class T, int COUNT, int VECTORS = 4>
void mix(Query* queries, const PageHalf values, int at = 0) {
  const int first = queries[0].from, stop = queries[COUNT - 1].to;
  for (; at + VECTORS * LANES <= values.size; at += VECTORS * LANES) {
    Floats sums[COUNT][VECTORS];
    EACH_OF(VECTORS, query, each) sums[query][each] = floats(queries[query].mixed + at + each * LANES);
    for (int token = first; token < stop; token++) {
      if (!at) values.prefetch(token, 1);
      const T* own = (const T*)values.values + token * values.size + at;
      EACH_OF(VECTORS, query, each) {
        sums[query][each] =
            fma(splat(queries[query].weights[token]), floats(own + each * LANES), sums[query][each]);
      }
    }
    EACH_OF(VECTORS, query, each) put(queries[query].mixed + at + each * LANES, sums[query][each]);
  }
  if constexpr (VECTORS * LANES > 16) mix<T, COUNT, VECTORS / 2>(queries, values, at);
}

// The queries come in the order of their positions.
template <class T, int COUNT = MAX_QUERIES>
void read_half(Role role, Query* queries, int count, PageHalf heads) {
  for (; count >= COUNT; queries += COUNT, count -= COUNT, heads.upcoming_bytes = 0)
    role == KEY ? score<T, COUNT>(queries, heads) : mix<T, COUNT>(queries, heads);
  if constexpr (COUNT > 1) read_half<T, COUNT - 1>(role, queries, count, heads);
}
