// Carries each state through its span's chunks, and leaves the reads in place of the values. The equations and layouts
// are in chunks.cuh and delta_net.cuh.
//
// Work:   the grid is (BLOCKS for each value head, items). The rows of S do not depend on each other, so a warp takes
//         16 of them. A block has a warp for each of an SM's schedulers, since most cards hold only one ring to an SM.
//         Every product is transposed, so that those rows are the mma's: S stays in fp32 accumulators, and each result
//         is the next A operand without leaving its registers.
//         Fragment rows g and g + 8 stand for values 2g and 2g + 1, which are then neighbours in memory.
// Shared: a ring of STAGES chunks. Rows past a chunk's end are zeros.
#include "delta_net/chunks.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, BLOCK_VALUES = WARPS * WARP_VALUES, BLOCKS = HEAD / BLOCK_VALUES;
constexpr int STAGES = 3, TOKEN_TILES = CHUNK_TOKENS / 8;
// If no entry of S or V passes this many units, none of D or the reads passes sqrt(HEAD) + CHUNK_TOKENS + 1 times as
// many, which fp16 holds. It keeps its whole precision for entries 2^24 times smaller.
constexpr float MOST_UNITS = 1024;

// A ValueRow, with only this block's values.
struct StagedRow {
  fp16 values[BLOCK_VALUES], t[CHUNK_TOKENS], p[CHUNK_TOKENS];
  Factors factors;
};

struct Stage {
  PaddedKeyRow keys[CHUNK_TOKENS];
  StagedRow rows[CHUNK_TOKENS];

  DEVICE void fetch(const KeyRow* from_keys, const ValueRow* from_rows, int tokens) {
    const uint4* key_pieces = opaque(reinterpret_cast<const uint4*>(from_keys + warp_id()) + lane_id());
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i += WARPS)
      copy_async_or_zero(reinterpret_cast<uint4*>(keys + warp_id() + i) + lane_id(),
                         key_pieces + i * sizeof(KeyRow) / 16, warp_id() + i < tokens);
    constexpr int VALUE_PIECES = BLOCK_VALUES / 8, PIECES = VALUE_PIECES + 2 * CHUNK_TOKENS / 8;  // before the factors
    const int row = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
    const int skipped = VALUE_PIECES * (piece < VALUE_PIECES ? blockIdx.x % BLOCKS : BLOCKS - 1);
    const uint4* pieces = opaque(reinterpret_cast<const uint4*>(from_rows + row) + skipped + piece);
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i += THREADS / PIECES)
      copy_async_or_zero(reinterpret_cast<uint4*>(rows + row + i) + piece, pieces + i * sizeof(ValueRow) / 16,
                         row + i < tokens);
    if (const int token = threadIdx.x; token < CHUNK_TOKENS)
      copy_async_or_zero(&rows[token].factors, &from_rows[token].factors, token < tokens);
  }
};

// The column of c[tile][i], in a result.
DEVICE int column_of(int tile, int i) { return 8 * tile + lane_id() % 4 * 2 + i % 2; }

template <int TILES, class Visit>
DEVICE void for_each(float (&c)[TILES][4], Visit visit) {
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(c[tile][i], tile, i);
}

template <int TILES>
DEVICE void scale(float (&c)[TILES][4], float factor) {
  for_each(c, [&](float& x, int, int) { x *= factor; });
}

// A result, rounded to be the A operand of the next product.
template <int TILES>
struct Operand {
  half2 a[TILES / 2][4];

  DEVICE Operand(const float (&c)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) a[i / 4][i % 4] = pack<false>(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
  }
};

// A warp's rows of S, as multiples of `unit`.
struct Matrix {
  float at[HEAD / 8][4] = {}, unit = 1;

  static DEVICE float2& pair(State* state, int value, int i) {
    return reinterpret_cast<float2&>(state->matrix[value + i % 2][column_of(i / 2, 0)]);
  }

  DEVICE void load(State* state, int value) {
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i) {
      const float2 x = pair(state, value, i);
      at[i / 2][i % 2 * 2] = x.x, at[i / 2][i % 2 * 2 + 1] = x.y;
    }
  }

  DEVICE void store(State* state, int value) const {
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i)
      pair(state, value, i) = {at[i / 2][i % 2 * 2] * unit, at[i / 2][i % 2 * 2 + 1] * unit};
  }

  // Choose the unit for a chunk. Each lane gives the largest value of its own tokens.
  DEVICE void fit(float largest_value) {
    float most[4] = {};
    for_each(at, [&](float x, int, int i) { most[i] = fmaxf(most[i], fabsf(x)); });
    const float largest = fmaxf(fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])) * unit, largest_value);
    // A power of two, so that changing it rounds nothing.
    const float next = __uint_as_float(__float_as_uint(warp_reduce(largest, Max())) & 0x7f800000) * (2 / MOST_UNITS);
    if (next != unit) scale(at, __fdividef(unit, next));
    unit = next;
  }

  // Take in a chunk, and give its reads. The lane has `value` and the next, among the stage's.
  DEVICE void advance(const Stage& stage, int tokens, int value, float (&reads)[TOKEN_TILES][4]) {
    const auto row = [&](int tile, int i) -> const StagedRow& { return stage.rows[column_of(tile, i)]; };
    float largest_value = 0;
    for_each(reads, [&](float, int tile, int i) { largest_value = fmaxf(largest_value, row(tile, i).factors.unit); });
    fit(largest_value);
    float errors[TOKEN_TILES][4] = {}, deltas[TOKEN_TILES][4] = {};
    const Operand<HEAD / 8> s(at);
    multiply<false, sizeof(PaddedKeyRow)>(errors, s.a, stage.keys->key);
    multiply<false, sizeof(PaddedKeyRow)>(reads, s.a, stage.keys->query);
    const float inverse = __fdividef(1, unit);
    for_each(errors, [&](float& x, int tile, int i) {
      const Factors factors = row(tile, i).factors;
      const float2 v = unpack_fp16(reinterpret_cast<const u32&>(row(tile, i).values[value]));
      x = (i < 2 ? v.x : v.y) * (factors.unit * inverse) - factors.from_start * x;
      reads[tile][i] *= LIFT * factors.from_start;
    });
    multiply<false, sizeof(StagedRow)>(deltas, Operand<TOKEN_TILES>(errors).a, stage.rows->t);
    scale(deltas, 1 / LIFT);
    multiply<false, sizeof(StagedRow)>(reads, Operand<TOKEN_TILES>(deltas).a, stage.rows->p);
    scale(reads, 1 / LIFT);
    for_each(deltas, [&](float& x, int tile, int i) { x *= row(tile, i).factors.to_end; });
    scale(at, stage.rows[tokens - 1].factors.from_start);
    multiply<true, sizeof(PaddedKeyRow)>(at, Operand<TOKEN_TILES>(deltas).a, stage.keys->key);
  }
};

DEVICE void store_reads(const float (&reads)[TOKEN_TILES][4], float unit, ValueRow* rows, int tokens, int value) {
  half2* pairs = reinterpret_cast<half2*>(rows[column_of(0, 0)].values + value);
#pragma unroll
  for (int tile = 0; tile < TOKEN_TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const half2 pair = pack<false>(reads[tile][i], reads[tile][i + 2]);
      if (column_of(tile, i) < tokens) pairs[(8 * tile + i) * sizeof(ValueRow) / sizeof(half2)] = pair;
    }
  if (lane_id() < tokens) rows[lane_id()].read_units[value / WARP_VALUES] = unit;
}

KERNEL(THREADS) delta_scan(const Counts* counts, const StateItem* items, int key_heads, int heads, u8* pool, int room,
                           u8* key_rows, u8* value_rows) {
  extern __shared__ __align__(128) u8 shared[];
  Stage* ring = reinterpret_cast<Stage*>(shared);
  wait_for_inputs();
  if (blockIdx.y >= counts->chunked_items) return;
  const StateItem item = items[blockIdx.y];
  const HeadSpan span = {item, int(blockIdx.x / BLOCKS), key_heads, heads, nullptr, pool};
  const KeyRow* keys = reinterpret_cast<const KeyRow*>(key_rows) + size_t(span.key_head) * room + item.row;
  ValueRow* rows = reinterpret_cast<ValueRow*>(value_rows) + size_t(span.head) * room + item.row;
  const auto first_of = [&](int chunk) {
    return min(max(chunk * CHUNK_TOKENS - item.start % CHUNK_TOKENS, 0), item.tokens);
  };
  const auto fetch = [&](int chunk) {
    const int first = first_of(chunk);
    if (first < item.tokens) ring[chunk % STAGES].fetch(keys + first, rows + first, first_of(chunk + 1) - first);
    else let_next_start();
    commit_copies();
  };

  const int staged = warp_id() * WARP_VALUES + lane_id() / 4 * 2, value = blockIdx.x % BLOCKS * BLOCK_VALUES + staged;
  Matrix matrix;
  if (item.source >= 0) matrix.load(span.state(item.source), value);
#pragma unroll 1
  for (int chunk = 1 - STAGES; first_of(chunk) < item.tokens; ++chunk) {
    wait_copies<STAGES - 2>();
    __syncthreads();  // this chunk has landed, and all warps have left the one before
    fetch(chunk + STAGES - 1);
    if (chunk < 0) continue;
    const int first = first_of(chunk), stop = first_of(chunk + 1);
    float reads[TOKEN_TILES][4] = {};
    matrix.advance(ring[chunk % STAGES], stop - first, staged, reads);
    store_reads(reads, matrix.unit, rows + first, stop - first, value);
    if (stop == item.snapshot_tokens) matrix.store(span.state(item.snapshot), value);
  }
  matrix.store(span.state(item.slot), value);
}
