// One attention head, spread over HEAD_THREADS neighbouring lanes, with its norm and its rotations: RoPE and Hadamard.
#pragma once
#include "common/norm.cuh"

constexpr int HEAD_BYTES = HEAD * 2, HEAD_CHUNKS = HEAD / 8;
constexpr int HEAD_THREADS = HEAD_CHUNKS / 2;

// HEAD is a power of two. A NARROW head has only SIZE channels, 80 or 96, and takes no more in global memory or in the
// products. In a tile its row is as long as any other, and its last lanes are idle.
#ifndef SIZE
#define SIZE HEAD
#endif
constexpr bool NARROW = SIZE < HEAD;
constexpr int SIZE_BYTES = SIZE * 2, PARTS = SIZE / 16;

// An online softmax's base before any score. It is finite so that two of them subtract to 0, and not to NaN.
constexpr float NO_SCORE = -1e30f;
constexpr float HEADROOM = 8;  // weights stay under 256, well inside fp16

// The slice of thread `part`: eight channels from 8 * part on, then their RoPE partners in the other half. Of a NARROW
// head it is sixteen from 16 * part on, or zeros if the thread is idle.
struct alignas(16) Slice { float at[16]; };

DEVICE bool is_idle(int part) { return NARROW && part >= PARTS; }

// Where a `side` of a slice, 0 or 1, lies among the head's chunks of eight channels.
DEVICE int chunk_index(int part, int side) { return NARROW ? 2 * part + side : part + side * HEAD_THREADS; }

DEVICE Slice joined(Floats8 low, Floats8 high) {
  Slice slice;
#pragma unroll
  for (int i = 0; i < 8; ++i) slice.at[i] = low.at[i], slice.at[i + 8] = high.at[i];
  return slice;
}

// `IS_BF16` is the type of the head in memory.
template <bool IS_BF16 = BF16>
DEVICE Slice load_slice(const void* head, int part) {
  if (is_idle(part)) return {};
  const uint4* chunks = static_cast<const uint4*>(head);
  return joined(unpack<IS_BF16>(chunks[chunk_index(part, 0)]), unpack<IS_BF16>(chunks[chunk_index(part, 1)]));
}

DEVICE Slice load_float_slice(const float* head, int part) {
  if (is_idle(part)) return {};
  const Floats8* chunks = reinterpret_cast<const Floats8*>(head);
  return joined(chunks[chunk_index(part, 0)], chunks[chunk_index(part, 1)]);
}

template <bool IS_BF16 = BF16>
DEVICE uint4 chunk_of(const Slice& slice, int side) {
  const float* x = slice.at + 8 * side;
  return {pack<IS_BF16>(x[0], x[1]), pack<IS_BF16>(x[2], x[3]), pack<IS_BF16>(x[4], x[5]), pack<IS_BF16>(x[6], x[7])};
}

// QK norm: an RMSNorm of each query and key head before RoPE, and in some models of each value head too.
// The whole warp must call it.
struct HeadNorm {
  const float* gains;  // f32 [rows][SIZE], for queries, keys and perhaps values; or null for no norm
  float epsilon;
  int rows = 2;

  DEVICE Slice of_query(const Slice& x, int part) const { return gains ? normed(x, gains, part) : x; }

  // A warp has both keys and values.
  DEVICE Slice of_key_or_value(const Slice& x, bool is_value, int part) const {
    if (!gains) return x;
    Slice result = normed(x, gains + (is_value ? rows - 1 : 1) * SIZE, part);
    if (is_value && rows == 2) result = x;
    return result;
  }

  DEVICE Slice normed(Slice x, const float* own_gains, int part) const {
    const Slice gain = load_float_slice(own_gains, part);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) squares = fmaf(x.at[i], x.at[i], squares);
    const float scale = inverse_rms(warp_reduce<HEAD_THREADS>(squares, Sum()), SIZE, epsilon);
#pragma unroll
    for (int i = 0; i < 16; ++i) x.at[i] = x.at[i] * scale * gain.at[i];
    return x;
  }
};

// A model's own scale for scores goes into its queries, so that the main loops keep a constant one. Ministral's grows
// with the position, as Llama 4's does.
struct QueryScale {
  float factor, beta;
  int span;

  DEVICE float at(int position) const { return beta ? factor * fmaf(beta, __logf(1 + position / span), 1) : factor; }

  DEVICE Slice scaled(Slice x, int position) const {
    const float scale = at(position);
#pragma unroll
    for (int i = 0; i < 16; ++i) x.at[i] *= scale;
    return x;
  }
};

// `starts` has the row of each slot's position 0, or is null. Dynamic RoPE has two tables, and images shift positions.
DEVICE const float* slot_rope(const float* rope, const int* starts, int slot) {
  return starts ? rope + size_t(starts[slot]) * SIZE : rope;
}

// Rotary position embedding (Su et al., 2021, arXiv:2104.09864). For a NARROW head the whole warp must call it.
// rope  f32  [positions][SIZE / 2][2]   cosine and sine
DEVICE Slice rotate(Slice x, const float* rope, int position, int part) {
  const Slice* turns = reinterpret_cast<const Slice*>(rope + size_t(position) * SIZE);
  Slice rotated;
  if constexpr (NARROW) {  // a chunk's partner is PARTS chunks away, in another lane
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int chunk = chunk_index(part, side), lane = lane_id() - part + (chunk + PARTS) % (2 * PARTS) / 2;
      const Slice cos_sin = turns[chunk % PARTS];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float partner = __shfl_sync(ALL_LANES, x.at[(side + PARTS) % 2 * 8 + i], lane);
        const float cos = cos_sin.at[2 * i], sin = chunk < PARTS ? -cos_sin.at[2 * i + 1] : cos_sin.at[2 * i + 1];
        rotated.at[8 * side + i] = is_idle(part) ? 0 : fmaf(x.at[8 * side + i], cos, partner * sin);
      }
    }
  } else {
    const Slice cos_sin = turns[part];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float cos = cos_sin.at[2 * i], sin = cos_sin.at[2 * i + 1];
      rotated.at[i] = fmaf(x.at[i], cos, -x.at[i + 8] * sin);
      rotated.at[i + 8] = fmaf(x.at[i + 8], cos, x.at[i] * sin);
    }
  }
  return rotated;
}

// The fast Walsh-Hadamard transform, not normalized. It is one butterfly for each bit of a channel's index, in any
// order, so it works however those bits are divided between LANES lanes and OWN values. The whole warp must call it.
//
// A NARROW head is transformed in blocks of 16 channels, and then mixed across its PARTS blocks by a Householder
// reflection: `hadamard` in gpu/kv_cache.py. Each lane has a run of its channels, or an equal share of every block.
template <int LANES, int OWN>
DEVICE void hadamard(float (&x)[OWN]) {
  static_assert(LANES * OWN == HEAD || LANES * OWN == SIZE, "the lanes hold one head");
  constexpr int BLOCK_OWN = LANES * OWN == HEAD ? OWN : 16 / LANES, BLOCK_LANES = NARROW ? 16 / BLOCK_OWN : LANES;
#pragma unroll
  for (int bit = 1; bit < BLOCK_OWN; bit *= 2) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      if (i & bit) continue;
      const float a = x[i], b = x[i | bit];
      x[i] = a + b, x[i | bit] = a - b;
    }
  }
#pragma unroll
  for (int bit = 1; bit < BLOCK_LANES; bit *= 2) {
    const float sign = lane_id() & bit ? -1 : 1;
#pragma unroll
    for (int i = 0; i < OWN; ++i) x[i] = fmaf(sign, x[i], shuffle_xor(x[i], bit));
  }
  if constexpr (NARROW) {
    const float root = is_idle(lane_id() % LANES / BLOCK_LANES) ? 0 : PARTS == 5 ? 2.23606798f : 2.44948974f;
#pragma unroll
    for (int first = 0; first < BLOCK_OWN; ++first) {
      float sum = 0;
#pragma unroll
      for (int i = first; i < OWN; i += BLOCK_OWN) sum += x[i];
#pragma unroll
      for (int bit = BLOCK_LANES; bit < LANES; bit *= 2) sum += shuffle_xor(sum, bit);
#pragma unroll
      for (int i = first; i < OWN; i += BLOCK_OWN) x[i] = __fmul_rn(root, fmaf(-2.f / PARTS, sum, x[i]));
    }
  }
}
