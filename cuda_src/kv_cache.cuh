// One layer's keys and values, and the rotation that queries and keys get on their way in.
//
//   qkv    half  [rows][heads + 2 * kv_heads][HEAD]         straight from the projection
//   cache  half  [pages][kv_heads][2][PAGE_TOKENS][HEAD]    rotated keys, then values
//   rope   f32   [positions][HEAD / 2][2]                   cosine and sine; channel i pairs with i + HEAD / 2
#pragma once
#include "batch.cuh"
#include "threads.cuh"

constexpr int HEAD_BYTES = HEAD * 2, HEAD_CHUNKS = HEAD / 8;
constexpr int ROPE_THREADS = HEAD_CHUNKS / 2;  // to rotate one head, each with a chunk from either half
constexpr int VALUES = PAGE_TOKENS * HEAD;     // from a key to its value

template <class Half>
DEVICE Half* page_keys(Half* cache, int page, int kv_head, int kv_heads) {
  return cache + (size_t(page) * kv_heads + kv_head) * 2 * VALUES;
}

struct ChunkPair { uint4 low, high; };  // chunks `part` and `part + ROPE_THREADS` of a head

DEVICE ChunkPair load_chunks(const half* head, int part) {
  const uint4* chunks = reinterpret_cast<const uint4*>(head);
  return {chunks[part], chunks[part + ROPE_THREADS]};
}

struct alignas(16) Turns { float2 at[8]; };  // the cosine and sine for each channel of a chunk

DEVICE Turns load_turns(const float* rope, int position, int part) {
  return reinterpret_cast<const Turns*>(rope + size_t(position) * HEAD)[part];
}

DEVICE ChunkPair rotate(ChunkPair chunks, Turns turns) {
  const Floats8 x = unpack(chunks.low), y = unpack(chunks.high);
  Floats8 low, high;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float cos = turns.at[i].x, sin = turns.at[i].y;
    low.at[i] = fmaf(x.at[i], cos, -y.at[i] * sin);
    high.at[i] = fmaf(y.at[i], cos, x.at[i] * sin);
  }
  return {pack(low), pack(high)};
}

// Store a token's key and value for one KV head. ROPE_THREADS threads share it, each with its own `part`.
DEVICE void append_head(half* keys, const half* key, int kv_heads, const float* rope, int position, int part) {
  const ChunkPair k = rotate(load_chunks(key, part), load_turns(rope, position, part));
  const ChunkPair v = load_chunks(key + kv_heads * HEAD, part);
  uint4* to = reinterpret_cast<uint4*>(keys + position % PAGE_TOKENS * HEAD) + part;
  to[0] = k.low, to[ROPE_THREADS] = k.high;
  to[VALUES / 8] = v.low, to[VALUES / 8 + ROPE_THREADS] = v.high;
}
