// What the gated delta net's kernels share: the state, and each token's way into the rule and out of it.
// gpu/delta_net.py has the equations. A warp takes one token of one head, and a lane has four neighbouring channels.
//
//   qkvz     half  [rows][q and k of each key head, v and z of each value head][HEAD]
//   ab       f32   [rows][a, b][value heads]
//   conv     f32   [the channels of q, k and v][TAPS]
//   rates    f32   [value heads], and dt_bias the same
//   gain     f32   [HEAD]
//   pool     State [entries][value heads]
//   out      half  [rows][value heads][HEAD]
#pragma once
#include "common/batch.cuh"
#include "common/sigmoid.cuh"
#include "common/threads.cuh"

constexpr int HEAD = 128, TAPS = 4, HISTORY = TAPS - 1;
constexpr int QUERY = 0, KEY = 1, VALUE = 2, GATE = 3;  // the parts of a row of qkvz
constexpr float UNIT_EPSILON = 1e-6f, QUERY_SCALE = 0.0883883476f;  // 1 / sqrt(HEAD)

struct alignas(16) State {
  float matrix[HEAD][HEAD];  // [value][key]
  half history[HISTORY][3][HEAD];
};

DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

template <bool IS_BF16 = BF16>
DEVICE uint2 pack(float4 x) { return {pack<IS_BF16>(x.x, x.y), pack<IS_BF16>(x.z, x.w)}; }

template <bool IS_BF16 = BF16>
DEVICE float4 unpack(uint2 x) {
  const float2 low = unpack<IS_BF16>(x.x), high = unpack<IS_BF16>(x.y);
  return {low.x, low.y, high.x, high.y};
}

// This lane's four channels of a head.
DEVICE uint2& own(half* head) { return reinterpret_cast<uint2*>(head)[lane_id()]; }
DEVICE uint2& own(fp16* head) { return reinterpret_cast<uint2*>(head)[lane_id()]; }
DEVICE float4& own(float* head) { return reinterpret_cast<float4*>(head)[lane_id()]; }
DEVICE uint2 own(const half* head) { return reinterpret_cast<const uint2*>(head)[lane_id()]; }
DEVICE float4 own(const float* head) { return reinterpret_cast<const float4*>(head)[lane_id()]; }

DEVICE float4 silu(float4 x) { return x * float4{sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }
DEVICE float sum_of_squares(float4 x) { return warp_reduce(dot(x, x), Sum()); }
DEVICE float4 unit_vector(float4 x) { return x * rsqrtf(sum_of_squares(x) + UNIT_EPSILON); }

// One value head of one span.
struct HeadSpan {
  StateItem item;
  int head, key_heads, heads;
  const half* qkvz;
  u8* pool;
  int key_head = head * key_heads / heads;

  DEVICE State* state(int entry) const { return reinterpret_cast<State*>(pool) + size_t(entry) * heads + head; }
  DEVICE int column(int part) const {
    return HEAD * (part < VALUE ? part * key_heads + key_head : 2 * key_heads + (part - VALUE) * heads + head);
  }

  // A token's q, k, v or z as projected. Those before the span come from its history.
  DEVICE uint2 input(int part, int token) const {
    const half* in_step = qkvz + size_t(item.row + token) * (2 * (key_heads + heads) * HEAD) + column(part);
    const half* head = token < 0 ? state(item.source)->history[HISTORY + token][part] : in_step;
    return (token >= 0) | (item.source >= 0) ? own(head) : uint2{0, 0};
  }

  // Three warps call it, one for each part, once nothing else will read the source's history.
  DEVICE void keep_history(int part) const {
    uint2 kept[HISTORY], early[HISTORY];
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) {
      kept[i] = input(part, item.kept - HISTORY + i);
      if (item.snapshot_tokens) early[i] = input(part, item.snapshot_tokens - HISTORY + i);
    }
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) {
      own(state(item.slot)->history[i][part]) = kept[i];
      if (item.snapshot_tokens) own(state(item.snapshot)->history[i][part]) = early[i];
    }
  }
};

// The causal convolution and its SiLU, for a run of TOKENS tokens of one part.
template <int TOKENS>
struct Convolution {
  float4 taps[4];  // of each of the lane's channels
  uint2 inputs[HISTORY + TOKENS];

  // Tokens from `stop` on repeat the one before it.
  DEVICE Convolution(const HeadSpan& span, const float* conv, int part, int first, int stop) {
#pragma unroll
    for (int i = 0; i < 4; ++i) taps[i] = reinterpret_cast<const float4*>(conv)[span.column(part) + 4 * lane_id() + i];
#pragma unroll
    for (int i = 0; i < HISTORY + TOKENS; ++i) inputs[i] = span.input(part, min(first - HISTORY + i, stop - 1));
  }

  DEVICE float4 operator[](int token) const {
    const float4 a = unpack(inputs[token]), b = unpack(inputs[token + 1]);
    const float4 c = unpack(inputs[token + 2]), d = unpack(inputs[token + 3]);
    return silu({dot(taps[0], {a.x, b.x, c.x, d.x}), dot(taps[1], {a.y, b.y, c.y, d.y}),
                 dot(taps[2], {a.z, b.z, c.z, d.z}), dot(taps[3], {a.w, b.w, c.w, d.w})});
  }
};

// How much of the state a token keeps, as a base-2 logarithm, and how strongly it writes.
struct alignas(8) Gates { float log_alpha, beta; };

DEVICE Gates gates_of(const HeadSpan& span, int token, const float* ab, const float* rates, const float* dt_bias) {
  const float* a = ab + size_t(span.item.row + token) * 2 * span.heads + span.head;
  const float x = *a + dt_bias[span.head], rate = rates[span.head], beta = sigmoid(a[span.heads]);
  return {-LOG2_E * rate * (x > 20 ? x : log1pf(expf(x))), beta};
}

// RMSNorm(S q / sqrt(HEAD)) * silu(z), from the `read` S q.
DEVICE void store_output(const HeadSpan& span, int token, float4 read, uint2 z, float4 gain, float epsilon, half* out) {
  read = read * QUERY_SCALE;
  const float4 normed = read * rsqrtf(fmaf(sum_of_squares(read), 1.f / HEAD, epsilon)) * gain;
  own(out + (size_t(span.item.row + token) * span.heads + span.head) * HEAD) = pack(normed * silu(unpack(z)));
}
