// One attention head, spread over HEAD_THREADS neighbouring lanes, with its norm and its rotations: RoPE and Hadamard.
#pragma once
#include "common/norm.cuh"

constexpr int HEAD_BYTES = HEAD * 2, HEAD_CHUNKS = HEAD / 8;
constexpr int HEAD_THREADS = HEAD_CHUNKS / 2;

// An online softmax's base before any score. It is finite so that two of them subtract to 0, and not to NaN.
constexpr float NO_SCORE = -1e30f;
constexpr float HEADROOM = 8;  // weights stay under 256, well inside fp16

// The slice of thread `part`: eight channels from 8 * part on, then their RoPE partners in the other half.
struct alignas(16) Slice { float at[16]; };

DEVICE Slice joined(Floats8 low, Floats8 high) {
  Slice slice;
#pragma unroll
  for (int i = 0; i < 8; ++i) slice.at[i] = low.at[i], slice.at[i + 8] = high.at[i];
  return slice;
}

// `IS_BF16` is the type of the head in memory.
template <bool IS_BF16 = BF16>
DEVICE Slice load_slice(const void* head, int part) {
  const uint4* chunks = static_cast<const uint4*>(head);
  return joined(unpack<IS_BF16>(chunks[part]), unpack<IS_BF16>(chunks[part + HEAD_THREADS]));
}

DEVICE Slice load_float_slice(const float* head, int part) {
  const Floats8* chunks = reinterpret_cast<const Floats8*>(head);
  return joined(chunks[part], chunks[part + HEAD_THREADS]);
}

// Chunk `part` of the head if `side` is 0, and chunk `part + HEAD_THREADS` if it is 1.
template <bool IS_BF16 = BF16>
DEVICE uint4 chunk_of(const Slice& slice, int side) {
  const float* x = slice.at + 8 * side;
  return {pack<IS_BF16>(x[0], x[1]), pack<IS_BF16>(x[2], x[3]), pack<IS_BF16>(x[4], x[5]), pack<IS_BF16>(x[6], x[7])};
}

// QK norm: an RMSNorm of each query and key head before RoPE, and in some models of each value head too.
// The whole warp must call it.
struct HeadNorm {
  const float* gains;  // f32 [rows][HEAD], for queries, keys and perhaps values; or null for no norm
  float epsilon;
  int rows = 2;

  DEVICE Slice of_query(const Slice& x, int part) const { return gains ? normed(x, gains, part) : x; }
  DEVICE Slice of_key(const Slice& x, int part) const { return gains ? normed(x, gains + HEAD, part) : x; }

  // A warp has both keys and values.
  DEVICE Slice of_key_or_value(const Slice& x, bool is_value, int part) const {
    if (!gains) return x;
    Slice result = normed(x, gains + (is_value ? rows - 1 : 1) * HEAD, part);
    if (is_value && rows == 2) result = x;
    return result;
  }

  DEVICE Slice normed(Slice x, const float* own_gains, int part) const {
    const Slice gain = load_float_slice(own_gains, part);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) squares = fmaf(x.at[i], x.at[i], squares);
    const float scale = inverse_rms(warp_reduce<HEAD_THREADS>(squares, Sum()), HEAD, epsilon);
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
  return starts ? rope + size_t(starts[slot]) * HEAD : rope;
}

// Rotary position embedding (Su et al., 2021, arXiv:2104.09864).
// rope  f32  [positions][HEAD / 2][2]   cosine and sine
DEVICE Slice rotate(Slice x, const float* rope, int position, int part) {
  const Slice cos_sin = reinterpret_cast<const Slice*>(rope + size_t(position) * HEAD)[part];
  Slice rotated;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float cos = cos_sin.at[2 * i], sin = cos_sin.at[2 * i + 1];
    rotated.at[i] = fmaf(x.at[i], cos, -x.at[i + 8] * sin);
    rotated.at[i + 8] = fmaf(x.at[i + 8], cos, x.at[i] * sin);
  }
  return rotated;
}

// The fast Walsh-Hadamard transform, not normalized. It is one butterfly for each bit of a channel's index, in any
// order, so it works however those bits are divided between LANES lanes and OWN values. The whole warp must call it.
template <int LANES, int OWN>
DEVICE void hadamard(float (&x)[OWN]) {
  static_assert(LANES * OWN == HEAD, "the lanes hold one head");
#pragma unroll
  for (int bit = 1; bit < OWN; bit *= 2) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      if (i & bit) continue;
      const float a = x[i], b = x[i | bit];
      x[i] = a + b, x[i | bit] = a - b;
    }
  }
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) {
    const float sign = lane_id() & bit ? -1 : 1;
#pragma unroll
    for (int i = 0; i < OWN; ++i) x[i] = fmaf(sign, x[i], shuffle_xor(x[i], bit));
  }
}
