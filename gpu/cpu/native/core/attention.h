// QK norm, RoPE, the append to the KV cache, and causal attention. Reference: gpu/cpu/attention.py.
//
//   qkv    float [rows][row_heads][size]: queries, and then perhaps keys, values and gates (see Device.attend)
//   pool   [pages][kv_heads] records. A plain one is [keys, values][PAGE_TOKENS][size], in halves or floats.
//   out    float [rows][heads][size]
//
// Work:   a task has a few neighbouring tokens of one request, and some query heads of one KV head. It reads
//         each page in the window once. A query's sums go page by page in the same order whatever else is in
//         the task, so its bits depend on no batch.
// Needs:  a size of 64 to 512 that 16 divides, and each request's rows side by side in the order of their positions.
#pragma once

#include <initializer_list>

#include "rows.h"
#include "softmax.h"
#include "threads.h"

struct Row {
  int32_t slot, position;
};

constexpr int QUERIES = 32;  // the most in a task

// attend(row, tokens, first_head, together), for each task of a step.
template <class Task>
void each_task(Threads& threads, const Row* rows, int64_t count, int64_t heads, int64_t group, Task attend) {
  // A KV head's query heads go together, unless that leaves too few tasks for the threads.
  int64_t together = min<int64_t>(group, QUERIES);
  while (group % together || (together > 1 && count * heads / together < threads.count())) together--;
  const int64_t tokens = QUERIES / together;
  auto begins_task = [&](int64_t row) {
    return !row || rows[row].slot != rows[row - 1].slot || rows[row].position % tokens == 0;
  };
  threads.each(heads / together * count, [&](int64_t task) {
    int64_t row = task % count, stop = row + 1;
    if (!begins_task(row)) return;  // an earlier row's task has it
    while (stop < count && !begins_task(stop)) stop++;
    attend(row, stop - row, task / count * together, together);
  });
}

struct Attend {
  int64_t heads, kv_heads, size, window;  // a window of 0 is none
  const int32_t* row_count;
  const Row* rows;
  const int32_t* pages;  // [slots][slot_pages]
  int64_t slot_pages;
  const float *qkv, *rope;
  const int32_t* rope_starts;  // the row of `rope` for each slot's position 0, or null
  uint8_t* pool;
  int64_t record_bytes, bits;  // 32 or 16 for plain pages
  const float* scales;         // these three are for packed ones
  const Half* centres;
  int64_t centre_rows;
  Norm norm;  // with gains for queries, keys, and if there are three rows, values
  int64_t gain_rows, row_heads;
  double scale, position_beta;  // these four are AttentionOptions in gpu/attention.py
  int64_t position_span;
  const float* sinks;
  float* out;

  void run(Threads& threads) const {
    const int64_t count = *row_count;
    if (row_heads > heads) threads.each(count, [&](int64_t row) { append(row); });
    each_task(threads, rows, count, heads, heads / kv_heads,
              [&](int64_t row, int tokens, int64_t head, int together) { attend(row, tokens, head, together); });
  }

  PackedHead packed(int64_t kv_head) const {
    return {int(bits), int(size), scales + kv_head * 4 * size, centres + kv_head * centre_rows * size};
  }

  uint8_t* record(int64_t slot, int64_t position, int64_t kv_head) const {
    return pool + (pages[slot * slot_pages + position / PAGE_TOKENS] * kv_heads + kv_head) * record_bytes;
  }

  const float* head_of(int64_t row, int64_t head) const {
    return qkv + (row * row_heads + head) * size;
  }

  void rotate(int64_t row, int64_t head, float* __restrict rotated) const {
    const int64_t position = rows[row].position + (rope_starts ? rope_starts[rows[row].slot] : 0),
                  half = size / 2;
    const float *x = head_of(row, head), *cos_sin = rope + position * size;
    float normed[MAX_HEAD_SIZE];
    if (norm.gain) {
      Norm{norm.gain + (head < heads ? 0 : size), norm.epsilon}.of(x, size).copy(0, size, normed);
      x = normed;
    }
    for (int64_t at = 0; at < half; at++) {
      rotated[at] = x[at] * cos_sin[2 * at] - x[at + half] * cos_sin[2 * at + 1];
      rotated[at + half] = x[at + half] * cos_sin[2 * at] + x[at] * cos_sin[2 * at + 1];
    }
  }

  void append(int64_t row) const {
    const auto [slot, position] = rows[row];
    const int64_t first_value = min(heads + kv_heads, row_heads - kv_heads);
    const Norm value_norm = {gain_rows > 2 ? norm.gain + 2 * size : nullptr, norm.epsilon};
    float x[MAX_HEAD_SIZE];
    for (int64_t head = 0; head < kv_heads; head++)
      for (Role role : {KEY, VALUE}) {
        if (role == KEY) rotate(row, heads + head, x);
        else value_norm.of(head_of(row, first_value + head), size).copy(0, size, x);
        uint8_t* own = record(slot, position, head);
        const int64_t first = (role * PAGE_TOKENS + position % PAGE_TOKENS) * size;
        if (bits < 16) packed(head).pack(x, role, position, own);
        else if (bits == 32) memcpy((float*)own + first, x, size * sizeof(float));
        else
          for (int64_t at = 0; at < size; at += LANES) put((Half*)own + first + at, floats(x + at));
      }
  }

  // Query i has token i / together, and head first_head + i % together.
  void attend(int64_t row, int tokens, int64_t first_head, int together) const {
    const int64_t kv_head = first_head / (heads / kv_heads), count = tokens * together;
    Query queries[QUERIES];
    for (int index = 0; index < count; index++) {
      Query& query = queries[index];
      rotate(row + index / together, first_head + index % together, query.q);
      if (bits < 16) packed(kv_head).to_cache_basis(query.q, QUERY);
      const float factor = scale_at(rows[row + index / together].position);
      for (int at = 0; at < size; at++) query.q[at] *= factor, query.mixed[at] = 0;
      query.totals = Floats{}, query.top = -3e38f;  // finite, as two of minus infinity differ by NaN
    }
    const int64_t start = rows[row].position, stop = start + tokens, oldest = oldest_seen(start);
    for (int64_t first = oldest - oldest % PAGE_TOKENS; first < stop; first += PAGE_TOKENS) {
      auto within = [&](int64_t at) { return int(min<int64_t>(max<int64_t>(at - first, 0), PAGE_TOKENS)); };
      for (int token = 0, index = 0; token < tokens; token++)
        for (int head = 0; head < together; head++, index++)
          queries[index].from = within(oldest_seen(start + token)),
          queries[index].to = within(start + token + 1);
      const uint8_t* page = record(rows[row].slot, first, kv_head);
      const bool is_last = first + PAGE_TOKENS >= stop;  // then the next task's head follows
      const uint8_t* next =
          is_last ? page + record_bytes : record(rows[row].slot, first + PAGE_TOKENS, kv_head);
      read(KEY, page, page + record_bytes / 2, first, kv_head, queries, count);
      read(VALUE, page, next, first, kv_head, queries, count);
    }
    for (int index = 0; index < count; index++) {
      const int64_t own_row = row + index / together, head = first_head + index % together;
      float* own = out + (own_row * heads + head) * size;
      const float sink = sinks ? expf(sinks[head] - queries[index].top) : 0;
      const float total = sum_of(queries[index].totals) + sink;
      for (int at = 0; at < size; at++) own[at] = queries[index].mixed[at] / total;
      if (bits < 16) packed(kv_head).from_cache_basis(own);
      if (row_heads <= heads + 2 * kv_heads) continue;
      const float* gate = head_of(own_row, heads + 2 * kv_heads + head);
      for (int at = 0; at < size; at++) own[at] /= 1 + expf(-gate[at]);
    }
  }

  float scale_at(int64_t position) const {
    return position_beta ? scale * (1 + position_beta * logf(1 + position / position_span)) : scale;
  }

  int64_t oldest_seen(int64_t position) const { return window ? max<int64_t>(position + 1 - window, 0) : 0; }

  // The keys or the values of the page that begins at position `first`.
  void read(Role role, const uint8_t* page, const uint8_t* next, int64_t first, int64_t kv_head,
            Query* queries, int count) const {
    const uint8_t* own = page + role * record_bytes / 2;
    PageHalf held = {own, size, next, size * bits / 8};
    if (bits == 32) return read_half<float>(role, queries, count, held);
    if (bits == 16 && count <= 2 * MAX_QUERIES) return read_half<Half>(role, queries, count, held);

    alignas(64) float expanded[PAGE_TOKENS * MAX_HEAD_SIZE];  // once for all the queries
    const int from = queries[0].from, to = queries[count - 1].to;
    if (bits < 16) packed(kv_head).unpack(page, role, first, from, to, expanded, size);
    else
      for (int at = from * size, end = to * size; at < end; at += LANES)
        put(expanded + at, floats((const Half*)own + at));
    held.values = expanded;
    read_half<float>(role, queries, count, held);
  }
};
