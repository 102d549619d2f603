// The whole gated delta net, token by token, for decodes and other short spans. Bound by reading and writing each
// state once: it stays in registers through the span. Layouts are in delta_net.cuh.
//
// Work:  the grid is (value heads, items). A block asks for all 64 KiB of its matrix at once, and two share an SM, so
//        one's bytes are in flight while the other computes. Eight lanes share four rows of the matrix, so the rule
//        itself needs no barrier. Every token runs the same instructions, so no cut of a sequence changes its bits.
//        A grid with fewer rows than there are items takes them in turn.
// Early: before the wait it reads the host's `counts` and `items`.
#include "delta_net/delta_net.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, TILE = WARPS;  // a tile of tokens goes through each phase together
constexpr int ROW_LANES = 8, ROWS = 4, QUADS = HEAD / 4 / ROW_LANES;

// A lane's share of the matrix: in each of ROWS rows, every eighth quad of keys.
struct Matrix {
  float4 at[ROWS][QUADS] = {};

  static DEVICE int first_row() { return threadIdx.x / ROW_LANES * ROWS; }
  static DEVICE float4& quad(float* row, int i) {
    return reinterpret_cast<float4*>(row)[i * ROW_LANES + threadIdx.x % ROW_LANES];
  }

  DEVICE void load(State* state) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int i = 0; i < QUADS; ++i) at[row][i] = quad(state->matrix[first_row() + row], i);
  }

  DEVICE void store(State* state) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int i = 0; i < QUADS; ++i) quad(state->matrix[first_row() + row], i) = at[row][i];
  }

  // S x, for the lane's rows.
  DEVICE float4 times(float* x) const {
    float sums[ROWS] = {};
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
#pragma unroll
      for (int row = 0; row < ROWS; ++row) sums[row] = dot(at[row][i], quad(x, i), sums[row]);
#pragma unroll
    for (float& sum : sums) sum = warp_reduce<ROW_LANES>(sum, Sum());
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // S = alpha S + beta (v - alpha S k) k^T
  DEVICE void update(float* k, float4 v, Gates gates) {
    const float alpha = fast_exp2(gates.log_alpha), beta = gates.beta;
    const float4 held = times(k);
    const float deltas[ROWS] = {beta * fmaf(-alpha, held.x, v.x), beta * fmaf(-alpha, held.y, v.y),
                                beta * fmaf(-alpha, held.z, v.z), beta * fmaf(-alpha, held.w, v.w)};
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float4 s = at[row][i] * alpha, key = quad(k, i);
        const float d = deltas[row];
        at[row][i] = {fmaf(d, key.x, s.x), fmaf(d, key.y, s.y), fmaf(d, key.z, s.z), fmaf(d, key.w, s.w)};
      }
  }
};

// Into L2, while the projection before still runs. At batch 1 that leaves no trip to memory after the wait.
DEVICE void prefetch_head(const HeadSpan& span, const float* conv, const float* rates, const float* dt_bias,
                          const float* gain) {
  if (warp_id() <= VALUE) prefetch(conv + (span.column(warp_id()) + 4 * lane_id()) * TAPS);
  if (warp_id() == GATE) prefetch(rates + span.head), prefetch(dt_bias + span.head), prefetch(gain + 4 * lane_id());
  if (span.item.source < 0) return;
  const u8* state = reinterpret_cast<const u8*>(span.state(span.item.source));
#pragma unroll
  for (int i = 0; i < sizeof(State); i += 128 * THREADS)
    if (i + 128 * threadIdx.x < sizeof(State)) prefetch(state + i + 128 * threadIdx.x);
}

DEVICE void run_span(const HeadSpan& span, const float* ab, const float* conv, const float* rates, const float* dt_bias,
                     const float* gain, float epsilon, half* out) {
  __shared__ __align__(16) float mixed[TILE][3][HEAD], reads[TILE][HEAD];
  __shared__ Gates gates[TILE];
  const StateItem& item = span.item;
  Matrix matrix;
  if (item.source >= 0) matrix.load(span.state(item.source));
  let_next_start();

  const int warp = uniform_warp_id(), part = warp % 4;
#pragma unroll 1
  for (int first = 0; first < item.tokens; first += TILE) {
    const int tokens = min(item.tokens - first, TILE);
    const uint2 z = span.input(GATE, first + min(warp, tokens - 1));
    if (part == GATE) {
      if (warp == GATE && lane_id() < tokens) gates[lane_id()] = gates_of(span, first + lane_id(), ab, rates, dt_bias);
    } else {
#pragma unroll 1
      for (int token = warp / 4; token < tokens; token += WARPS / 4) {
        const float4 x = Convolution<1>(span, conv, part, first + token, item.tokens)[0];
        own(mixed[token][part]) = part == VALUE ? x : unit_vector(x);
      }
    }
    const float4 gains = own(gain);
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      const int row = Matrix::first_row(), done = first + token + 1;
      matrix.update(mixed[token][KEY], reinterpret_cast<float4&>(mixed[token][VALUE][row]), gates[token]);
      if (done == item.kept) matrix.store(span.state(item.slot));
      if (done == item.snapshot_tokens) matrix.store(span.state(item.snapshot));
      const float4 read = matrix.times(mixed[token][QUERY]);
      if (threadIdx.x % ROW_LANES == 0) reinterpret_cast<float4&>(reads[token][row]) = read;
    }
    __syncthreads();
    if (warp < tokens) store_output(span, first + warp, own(reads[warp]), z, gains, epsilon, out);
  }
  if (warp >= WARPS - 3) span.keep_history(WARPS - 1 - warp);  // the warps that have the least to do
}

RESIDENT_KERNEL(THREADS, 2) delta_recurrent(const Counts* counts, const StateItem* items, int key_heads, int heads,
                                            const half* qkvz, const float* ab, const float* conv, const float* rates,
                                            const float* dt_bias, const float* gain, float epsilon, u8* pool,
                                            half* out) {
  const int count = counts->recurrent_items;
  HeadSpan span = {items[blockIdx.y], int(blockIdx.x), key_heads, heads, qkvz, pool};
  // No live item is negative: that half of the test only makes the compiler read the item beside the count.
  const bool spare = (blockIdx.y >= count) | ((span.item.row | span.item.slot) < 0);
  if (OVERLAP && !spare) prefetch_head(span, conv, rates, dt_bias, gain);
  wait_for_inputs();
  if (spare) return;
#pragma unroll 1
  for (int next = blockIdx.y + gridDim.y;; next += gridDim.y) {
    run_span(span, ab, conv, rates, dt_bias, gain, epsilon, out);
    if (next >= count) return;
    span.item = items[next];
  }
}
