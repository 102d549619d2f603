// How keys and values reach attention_prefill_wgmma.cu: rings of tiles in shared memory, filled two turns ahead.
// Mirrored in gpu/cuda/attention_wgmma.py.
//
//   keys    half  [KEY_STAGES][TURN_KEYS][HEAD]     laid out by tile_offset
//   values  half  [VALUE_STAGES][TURN_KEYS][HEAD]   the last two hold the queries, until turn 0
//   packed  u8    [PACKED_STAGES][STAGE_BYTES]      pages on their way to being dequantized
//
// Turn t multiplies by its own keys and by the values of turn t - 1. Each thread calls `release`, meets the others at
// one barrier, and calls `refill(t)`. Past that barrier turn t + 1 can be read, and turn t - 1 has ended everywhere.
#pragma once
#include "attention/kv_cache.cuh"
#include "common/wgmma.cuh"

// Packed pages leave room for only one to a turn.
constexpr int TURN_PAGES = KV_BITS == 16 ? 2 : 1, TURN_KEYS = TURN_PAGES * PAGE_TOKENS;
constexpr int TURN_BYTES = TURN_KEYS * HEAD_BYTES;
constexpr u32 KEY_STAGES = 3, VALUE_STAGES = 4, PACKED_STAGES = 4;
static_assert(TILE_PANEL_BYTES == PANEL_ALIGNMENT, "wgmma reads the tiles");

template <int THREADS>
struct Rings {
  u8* shared;
  KvHead kv;
  int first_page, stop_key;  // only `has` may be called if there is no key between them

  DEVICE int first_key(int turn) const { return first_page * PAGE_TOKENS + turn * TURN_KEYS; }
  DEVICE bool has(int turn) const { return first_key(turn) < stop_key; }

  DEVICE u8* keys(int turn) const { return shared + turn % KEY_STAGES * TURN_BYTES; }
  DEVICE u8* values(int turn) const { return shared + (KEY_STAGES + turn % VALUE_STAGES) * TURN_BYTES; }
  DEVICE int to_values(int turn) const { return values(turn) - keys(turn); }
  DEVICE u8* queries() const { return values(2); }

#if KV_BITS == 16
  DEVICE void start() const { fetch(0), fetch(1); }

  // Return once turn 0 and the queries can be read.
  DEVICE void wait_for_first() const {
    wait_copies<1>();
    fence_proxy();
    __syncthreads();
  }

  DEVICE void release() const { wait_copies<0>(), fence_proxy(); }
  DEVICE void refill(int turn) const { fetch(turn + 2); }

 private:
  // A last turn may lack its second page. That becomes zeros, and its entry in the page table is not read.
  DEVICE void fetch(int turn) const {
    if (has(turn)) {
      const int page = first_page + turn * TURN_PAGES, written = stop_key - first_key(turn);
      const u8* first = kv.record(page, RECORD_BYTES);
      const u8* second = kv.record(page + (written > PAGE_TOKENS), RECORD_BYTES);
      fetch_record<THREADS>(keys(turn), to_values(turn), first, written);
      fetch_record<THREADS>(keys(turn) + TURN_BYTES / 2, to_values(turn), second, written - PAGE_TOKENS);
    }
    commit_copies();
  }
#else
  DEVICE void start() const {
#pragma unroll
    for (int turn = 0; turn < PACKED_STAGES; ++turn) fetch(turn);
  }

  DEVICE void wait_for_first() const {
    wait_copies<2>();
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) expand(turn);
    fence_proxy();
    __syncthreads();
  }

  DEVICE void release() const { wait_copies<1>(), fence_proxy(); }
  DEVICE void refill(int turn) const { fetch(turn + PACKED_STAGES), expand(turn + 2); }

 private:
  DEVICE u8* packed(int turn) const {
    return shared + (KEY_STAGES + VALUE_STAGES) * TURN_BYTES + turn % PACKED_STAGES * STAGE_BYTES;
  }

  DEVICE void fetch(int turn) const {
    if (has(turn)) fetch_page<THREADS>(packed(turn), kv, first_page + turn, PAGE_TOKENS);
    commit_copies();
  }

  DEVICE void expand(int turn) const {
    if (!has(turn)) return;
    const int written = stop_key - first_key(turn);
    expand_page<THREADS, true>(keys(turn), to_values(turn), packed(turn), first_page + turn, written);
  }
#endif
};
