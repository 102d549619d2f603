// The 16-bit format of the KV cache. kv_cache.cuh includes it, and says what a format provides.
//
//   record  half  [2][PAGE_TOKENS][SIZE]   rotated keys, then values
#pragma once

constexpr int RECORD_BYTES = ROLES * PAGE_TOKENS * SIZE_BYTES + TURNED_BYTES, STAGE_BYTES = TILE_BYTES;
constexpr bool TILE_BF16 = BF16;

DEVICE void to_cache_basis(Slice&, const KvHead&, int, int) {}

template <int LANES, int RUN, int OWN>
DEVICE void from_cache_basis(float (&)[OWN], const KvHead&) {}

DEVICE void store_token(const KvHead& kv, const Slice& x, int role, int position, int part, bool live) {
  if (!live || is_idle(part)) return;
  u8* record = kv.record(position / PAGE_TOKENS, RECORD_BYTES);
  u8* row = record + (role * PAGE_TOKENS + position % PAGE_TOKENS) * SIZE_BYTES;
  reinterpret_cast<uint4*>(row)[chunk_index(part, 0)] = chunk_of(x, 0);
  reinterpret_cast<uint4*>(row)[chunk_index(part, 1)] = chunk_of(x, 1);
}

// Start the block copying a record's keys into a tile, and its values into one `to_values` bytes further on. Rows from
// `written` on become zeros: the page may hold anything there, and a weight of zero does not cancel a NaN.
template <int THREADS>
DEVICE void fetch_record(u8* keys, int to_values, const u8* record, int written) {
  constexpr int ROWS_AT_ONCE = THREADS / HEAD_CHUNKS;
  const int first = threadIdx.x / HEAD_CHUNKS;
  const u8* from = opaque(record + threadIdx.x * 16 - first * (HEAD_BYTES - SIZE_BYTES));
  if (is_idle(threadIdx.x % HEAD_CHUNKS / 2)) written = 0;
#pragma unroll
  for (int row = 0; row < 2 * PAGE_TOKENS; row += ROWS_AT_ONCE) {
    // The swizzle repeats every eight rows, so a thread works it out only once or twice.
    const int token = row % PAGE_TOKENS;
    u8* to = keys + tile_offset(first + row % 8, threadIdx.x % HEAD_CHUNKS) + token / 8 * 8 * HEAD_BYTES;
    copy_async_or_zero(to + row / PAGE_TOKENS * to_values, from + row * SIZE_BYTES, token < written - first);
  }
}

template <int THREADS>
DEVICE void fetch_page(u8* stage, const KvHead& kv, int page, int written) {
  fetch_record<THREADS>(stage, TILE_BYTES / 2, kv.record(page, RECORD_BYTES), written);
}

struct PageReader : TileReader {
  DEVICE PageReader(const u8* stage, int first_key, int, int) : TileReader(stage, first_key) {}
};
