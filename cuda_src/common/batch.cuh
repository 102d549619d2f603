// What the host says about a step. Graphs freeze a kernel's arguments, so all that changes between steps
// is read from these tables, and blocks past a count do nothing. Mirrored in gpu/batch.py.
#pragma once
#include "common/ptx.cuh"

constexpr int PAGE_TOKENS = 64, CHUNK_TOKENS = 32;

struct Counts { int rows, page_writes, decode_items, prefill_items, samples, drafts, recurrent_items, chunked_items, chunks; };

// One token of the step: a row of every activation buffer.
struct alignas(8) Row { int slot, position; };

// The draft that a row reads in place of its slot's token, or -1.
DEVICE int draft_of(const Counts* counts, const int* drafts, int row) {
  return row < counts->drafts ? drafts[row] : -1;
}

// A change to the page table, as an index into [slots][slot_pages].
struct alignas(8) PageWrite { int index, page; };

// Attention's work items take pages [first_page, stop_page) of a context, as number `split` of its `splits`.
// `splits_before` counts the items of the contexts that were split before this one.

// For 16 of the queries of a short span, which are counted as below. The span starts at `row`.
struct alignas(16) DecodeItem {
  int row, slot, position, first_page, stop_page, splits_before;
  short split, splits, tokens, first_query;
};

// For a tile of a longer span's queries. The span starts at `row`, and its queries are counted token by token,
// through the heads that share one KV head.
struct alignas(8) PrefillItem {
  int row, slot, start, tokens, first_query, first_page, stop_page, splits_before, split, splits;
};

// A span, for a delta net. It starts from entry `source` of the pool of states, or from zeros if that is -1. Entry
// `slot` gets the state after `kept` tokens, and entry `snapshot` the state after `snapshot_tokens`, unless that is 0.
struct alignas(16) StateItem { int row, start, tokens, kept, source, slot, snapshot, snapshot_tokens; };

// Tokens [first, first + tokens) of a chunked item. Spans are cut at the positions that CHUNK_TOKENS divides.
struct Chunk { int item, first, tokens; };
