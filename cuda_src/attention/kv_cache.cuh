// One layer's keys and values, in pages that a table maps to each request, as in PagedAttention (Kwon et al., 2023,
// arXiv:2309.06180). KV_BITS selects the format, and each format's header defines the same names:
//
//   RECORD_BYTES, STAGE_BYTES   one KV head's part of a page, in the pool and in shared memory
//   TILE_BF16                   the type that attention multiplies in
//   to_cache_basis, from_cache_basis, store_token, fetch_page, PageReader
//
//   qkv   half  [rows][row_heads][SIZE]   straight from the projection: queries, keys, values, and perhaps gates. A row
//                                         that ends with its keys makes its values from those, and a row of queries
//                                         alone appends nothing.
//   pool  u8    [pages][kv_heads][RECORD_BYTES]
#pragma once
#include "attention/head.cuh"
#include "common/batch.cuh"
#include "common/sigmoid.cuh"

enum Role { KEY, VALUE, QUERY, OUTPUT };

// A record of latent attention has latents in place of both keys and values. It ends in half [PAGE_TOKENS][64], the
// turned keys. Mirrored in gpu/latent_cache.py.
#ifndef LATENT
#define LATENT 0
#endif
constexpr int ROLES = LATENT ? 1 : 2, TURNED_BYTES = LATENT * PAGE_TOKENS * 128;

// Gated attention (Qiu et al., 2025, arXiv:2505.06708): a row may end in a gate for each query head, whose sigmoid
// multiplies that head's output. This is the head's gate, or null.
DEVICE const half2* gate_of(const half* qkv, int row, int head, int heads, int kv_heads, int row_heads) {
  const int first = heads + 2 * kv_heads;
  if (row_heads <= first) return nullptr;
  return reinterpret_cast<const half2*>(qkv + (size_t(row) * row_heads + first + head) * SIZE);
}

DEVICE void apply_gate(float* pair, half2 gate) {
  const float2 logits = unpack(gate);
  pair[0] *= sigmoid(logits.x), pair[1] *= sigmoid(logits.y);
}

// What a block needs of one KV head. `scales` and `centres` are for the packed formats (kv_packed.cuh).
struct KvHead {
  u8* pool;
  const float* scales;
  const fp16* centres;
  const int* pages;  // of one request
  int kv_head, kv_heads, slot_pages;

  DEVICE u8* record(int page, int bytes) const { return pool + (size_t(pages[page]) * kv_heads + kv_head) * bytes; }
  DEVICE const float* scale(int role) const { return scales + (kv_head * 4 + role) * SIZE; }
  DEVICE const fp16* centre(int row) const { return centres + (size_t(kv_head) * (1 + slot_pages) + row) * SIZE; }
};

// A tile in shared memory has a head to a row. Each eight rows are stored together, as swizzled panels of 64 channels,
// which both ldmatrix and wgmma can read. So a row that is a multiple of 8 starts at row * HEAD_BYTES.
constexpr int TILE_PANEL_BYTES = 8 * 128;

DEVICE int tile_offset(u32 row, u32 chunk) {
  return row / 8 * 8 * HEAD_BYTES + chunk / 8 * TILE_PANEL_BYTES + swizzled(row % 8, chunk % 8, 128);
}

// A lane's offset in the four matrices of a 16 x 16 block of a tile, `step` blocks along the head.
DEVICE int block_offset(int row, int half_block, int step) {
  return (tile_offset(row, half_block) ^ step % 4 * 32) + step / 4 * TILE_PANEL_BYTES;
}

// B fragments from a tile that holds a page of 16-bit keys and then values.
// Each call covers keys [16 * block, 16 * block + 16) from `first_key`, and channels [16 * step, 16 * step + 16).
struct TileReader {
  static constexpr bool TAKES_ANY_STEP = true;  // even one that is not known until run time
  const u8* rows;

  DEVICE TileReader(const u8* tile, int first_key) : rows(tile + first_key * HEAD_BYTES) {}

  // k[0], k[1] are the first eight keys, and k[2], k[3] the rest.
  DEVICE void keys(half2 (&k)[4], int block, int step) {
    const int lane = lane_id();
    load_matrices(k, rows + block * 16 * HEAD_BYTES + block_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2, step));
  }

  // v[0], v[1] are the first eight channels, and v[2], v[3] the rest.
  DEVICE void values(half2 (&v)[4], int block, int step) {
    const int lane = lane_id();
    const u8* first = rows + (PAGE_TOKENS + block * 16) * HEAD_BYTES;
    load_matrices_transposed(v, first + block_offset(lane % 16, lane / 16, step));
  }
};

constexpr int TILE_BYTES = 2 * PAGE_TOKENS * HEAD_BYTES;

#if KV_BITS == 16
#include "attention/kv_plain.cuh"
#else
#include "attention/kv_packed.cuh"
#endif

constexpr int APPEND_THREADS = 2 * HEAD_THREADS;  // for one token and KV head: first its key, then its value

// Store a token's key and value. The whole warp must call it, and only `live` threads write.
DEVICE void append(const KvHead& kv, const half* projected, int heads, int row_heads, HeadNorm norm, const float* rope,
                   int position, bool live) {
  const int role = lane_id() / HEAD_THREADS % 2, part = lane_id() % HEAD_THREADS;
  const int first = role == KEY ? heads : min(heads + kv.kv_heads, row_heads - kv.kv_heads);
  Slice x = norm.of_key_or_value(load_slice(projected + (first + kv.kv_head) * SIZE, part), role == VALUE, part);
  if (NARROW || role == KEY) {
    const Slice rotated = rotate(x, rope, position, part);
    if (role == KEY) x = rotated;
  }
  to_cache_basis(x, kv, role, part);
  store_token(kv, x, role, position, part, live);
}
