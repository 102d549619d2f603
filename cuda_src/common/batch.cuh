// What the host says about a step. Graphs freeze a kernel's arguments, so all that changes between steps
// is read from these tables, and blocks past a count do nothing. Mirrored in gpu/batch.py.
#pragma once
#include "common/ptx.cuh"

constexpr int PAGE_TOKENS = 64;

struct Counts { int rows, page_writes, decode_items, prefill_items, samples, drafts; };

// One token of the step: a row of every activation buffer.
struct alignas(8) Row { int slot, position; };

// The draft that a row reads in place of its slot's token, or -1.
DEVICE int draft_of(const Counts* counts, const int* drafts, int row) {
  return row < counts->drafts ? drafts[row] : -1;
}

// A change to the page table, as an index into [slots][slot_pages].
struct alignas(8) PageWrite { int index, page; };

// One of `splits` neighbouring work items that split the pages of a token and its drafts, for 16 of their queries,
// which are counted as below. `row` and `position` are the span's first. Items that are split come first.
struct alignas(16) DecodeItem {
  int row, slot, position, first_page, stop_page, split, splits;
  short tokens, first_query;
};

// A tile of a longer span's queries. The span starts at `row`, and its queries are counted token by token,
// through the heads that share one KV head.
struct alignas(16) PrefillItem { int row, slot, start, tokens, first_query; };
