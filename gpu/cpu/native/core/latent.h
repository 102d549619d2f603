// Latent attention: the latent's norm, RoPE, the append to the cache, and causal attention.
// Records: gpu/latent_cache.py. Reference: gpu/cpu/latent.py.
//
//   absorbed, out  float [rows][heads][LATENT]
//   q              float [rows][heads][q_width]   only the last TURNED of a head are read
//   kv             float [rows][kv_width]         it ends in the latent and the key, before their norm and RoPE
//
// Work:   as in attention.h. A task expands each page once, to rows that serve as both keys and values.
#pragma once

#include "attention.h"

struct AttendLatent {
  int64_t heads, q_width, kv_width, adjacent;
  double scale;
  const int32_t* row_count;
  const Row* rows;
  const int32_t* pages;  // [slots][slot_pages]
  int64_t slot_pages;
  const float *absorbed, *q, *kv, *rope;
  const int32_t* rope_starts;  // or null
  uint8_t* pool;
  int64_t record_bytes, plain_bits, bits;  // the first is 32 or 16, and is that of the turned keys
  const float* scales;
  Norm norm;
  float* out;

  static constexpr int LATENT = 512, TURNED = 64, SIZE = LATENT + TURNED;
  static_assert(SIZE <= MAX_HEAD_SIZE);

  void run(Threads& threads) const {
    threads.each(*row_count, [&](int64_t row) { append(row); });
    each_task(threads, rows, *row_count, heads, heads,
              [&](int64_t row, int tokens, int64_t head, int together) { attend(row, tokens, head, together); });
  }

  PackedHead packed() const { return {int(bits), LATENT, scales, nullptr, 1}; }

  uint8_t* record(int64_t slot, int64_t position) const {
    return pool + pages[slot * slot_pages + position / PAGE_TOKENS] * record_bytes;
  }
  int64_t turned_at() const { return record_bytes - PAGE_TOKENS * TURNED * plain_bits / 8; }

  void turn(int64_t row, const float* x, float* __restrict turned) const {
    const float* cos_sin = rope + (rows[row].position + (rope_starts ? rope_starts[rows[row].slot] : 0)) * TURNED;
    for (int at = 0; at < TURNED; at += 2) {
      const float first = x[adjacent ? at : at / 2], second = x[adjacent ? at + 1 : (at + TURNED) / 2];
      turned[at] = first * cos_sin[at] - second * cos_sin[at + 1];
      turned[at + 1] = second * cos_sin[at] + first * cos_sin[at + 1];
    }
  }

  // These two copy one token's row of a plain [PAGE_TOKENS][size].
  void write_plain(const float* x, uint8_t* plain, int token, int size) const {
    for (int at = 0; at < size; at += LANES)
      if (plain_bits == 32) put((float*)plain + token * size + at, floats(x + at));
      else put((Half*)plain + token * size + at, floats(x + at));
  }
  void read_plain(float* x, const uint8_t* plain, int token, int size) const {
    for (int at = 0; at < size; at += LANES)
      if (plain_bits == 32) put(x + at, floats((const float*)plain + token * size + at));
      else put(x + at, floats((const Half*)plain + token * size + at));
  }

  void append(int64_t row) const {
    const auto [slot, position] = rows[row];
    const float* given = kv + (row + 1) * kv_width - SIZE;
    uint8_t* own = record(slot, position);
    float x[LATENT];
    norm.of(given, LATENT).copy(0, LATENT, x);
    if (bits < 16) packed().pack(x, VALUE, position, own);
    else write_plain(x, own, position % PAGE_TOKENS, LATENT);
    turn(row, given + LATENT, x);
    write_plain(x, own + turned_at(), position % PAGE_TOKENS, TURNED);
  }

  // Query i has token i / together, and head first_head + i % together.
  void attend(int64_t row, int tokens, int64_t first_head, int together) const {
    const int count = tokens * together;
    const auto head_of = [&](int index) { return (row + index / together) * heads + first_head + index % together; };
    Query queries[QUERIES];
    for (int index = 0; index < count; index++) {
      Query& query = queries[index];
      memcpy(query.q, absorbed + head_of(index) * LATENT, LATENT * sizeof(float));
      if (bits < 16) packed().to_cache_basis(query.q, QUERY);
      turn(row + index / together, q + (head_of(index) + 1) * q_width - TURNED, query.q + LATENT);
      for (int at = 0; at < SIZE; at++) query.q[at] *= float(scale), query.mixed[at] = 0;
      query.totals = Floats{}, query.top = -3e38f, query.from = 0;
    }
    const int64_t start = rows[row].position;
    alignas(64) float expanded[PAGE_TOKENS * SIZE];
    for (int64_t first = 0; first < start + tokens; first += PAGE_TOKENS) {
      for (int index = 0; index < count; index++)
        queries[index].to = min<int64_t>(max<int64_t>(start + index / together + 1 - first, 0), PAGE_TOKENS);
      const uint8_t* page = record(rows[row].slot, first);
      const int held = queries[count - 1].to;
      if (bits < 16) packed().unpack(page, VALUE, first, 0, held, expanded, SIZE);
      for (int token = 0; token < held; token++) {
        if (bits >= 16) read_plain(expanded + token * SIZE, page, token, LATENT);
        read_plain(expanded + token * SIZE + LATENT, page + turned_at(), token, TURNED);
      }
      for (Role role : {KEY, VALUE}) read_half<float>(role, queries, count, {expanded, SIZE, nullptr, 0});
    }
    for (int index = 0; index < count; index++) {
      float* own = out + head_of(index) * LATENT;
      const float total = sum_of(queries[index].totals);
      for (int at = 0; at < LATENT; at++) own[at] = queries[index].mixed[at] / total;
      if (bits < 16) packed().from_cache_basis(own);
    }
  }
};
