// The second half of LoRA's segmented matmul: out = epilogue(sums + B shrunk). The base's rows get only the epilogue.
// Bound by latency in a decode step, and by reading the sums in a long prefill.
//
//   shrunk  Shrunk  [shrink_blocks]   as lora_shrink.cu left them, with the same `inputs` and `max_blocks`
//   b       half    [slots][max_rank][each part's padded width in turn]
//   sums    f32     [rows][outputs]   of the base matmul. With a gated epilogue, the two parts alternate.
//   out     as `epilogue` says (gemm/epilogue.cuh). It may be `sums`.
//
// Work:    a segment's blocks share its columns, and a warp takes 32 at a time, for all of the segment's rows.
//          A block first adds up the splits of the chunks that its columns need, in a fixed order.
// Range:   A x can pass float16's range. So each row of a chunk is brought to about 2^14 by a power of two before it
//          is rounded, and its product is scaled back in fp32.
// Shared:  a `RankChunk` for each that an adapter may have.
// Overlap: the tables and the first weights are read before wait_for_inputs().
// Needs:   a block for each segment. Reference: gpu/cpu/lora.py.
#include "lora/finish.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, WARP_COLUMNS = 32;

DEVICE float4 shuffle_xor(float4 v, int mask) {
  return {shuffle_xor(v.x, mask), shuffle_xor(v.y, mask), shuffle_xor(v.z, mask), shuffle_xor(v.w, mask)};
}

// Fill chunks [first, stop). A thread adds up to eight splits of four ranks, and four threads share any more.
DEVICE void add_splits(RankChunk* chunks, int first, int stop, const Shrunk* shrunk, int splits, int rows) {
  const int ways = splits > 8 ? MAX_SPLITS / 8 : 1, quad = threadIdx.x % 4, way = threadIdx.x / 4 % ways;
  const int tasks = (stop - first) * rows;
#pragma unroll 1
  for (int earlier = 0; earlier < tasks; earlier += THREADS / 4 / ways) {
    const int task = earlier + threadIdx.x / 4 / ways, chunk = first + task / rows, row = task % rows;
    const Shrunk* own = shrunk + chunk / GROUP_CHUNKS * splits + 8 * way;
    const int count = task < tasks ? splits - 8 * way : 0;
    float4 held[8] = {}, sum = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) held[i] = own[i].at[row][chunk % GROUP_CHUNKS * 4 + quad];
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = sum + held[i];
#pragma unroll 1
    for (int mask = 4; mask < 4 * ways; mask *= 2) sum = sum + shuffle_xor(sum, mask);

    const float largest = fmaxf(fmaxf(fabsf(sum.x), fabsf(sum.y)), fmaxf(fabsf(sum.z), fabsf(sum.w)));
    const int exponent = max(int(__float_as_uint(warp_reduce<4>(largest, Max())) >> 23) - 14, 1);  // with its bias
    sum = sum * __uint_as_float((254 - exponent) << 23);
    if (task >= tasks || way) continue;
    chunks[chunk].values[row][quad] = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
    if (quad == 0) chunks[chunk].scales[row] = __uint_as_float(exponent << 23);
  }
}

// A warp's 32 columns of the sums, as two strips of 16. Lane 4g + t has columns 4g to 4g + 3: two of each strip,
// which are rows g and g + 8 of its mma. If the parts alternate, the first strip is the gate's and the second the up's.
struct Strips {
  Quad quad;
  bool gated;
  int first_chunk[2], chunks[2];
  int b_column[2];  // of the lane's pair

  // `unit` counts such runs through the parts' padded columns, or if they alternate, through both at once.
  DEVICE static Strips of(int unit, bool gated, const Runs& columns, const Runs& b_columns, const Runs& chunks,
                          int outputs) {
    const int g = lane_id() / 4, first = unit * WARP_COLUMNS, part = gated ? 0 : b_columns.part_at(first);
    const int column = first + 4 * g - b_columns.start(part) + columns.start(part), other = gated ? 1 : part;
    const int count = min(columns.stop(other) - column, 4), pair = first / 2 + 2 * g;
    return {{column, count, count == 4 && (column | outputs) % 4 == 0},
            gated,
            {chunks.start(part), chunks.start(other)},
            {chunks.length(part), chunks.length(other)},
            {gated ? pair : 2 * pair, gated ? b_columns.second + pair : 2 * pair + 2}};
  }

  // Ranks 4t to 4t + 3 of a chunk, for each strip's pair of columns.
  DEVICE void fetch(u32 (&words)[2][4], const half* b, int row_length, int chunk) const {
    const half* first = b + size_t(chunk * CHUNK_RANKS + lane_id() % 4 * 4) * row_length;
    if (gated) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int s = 0; s < 2; ++s)
          if (chunk < chunks[s]) words[s][i] = *reinterpret_cast<const u32*>(first + i * row_length + b_column[s]);
    } else if (chunk < chunks[0]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 both = *reinterpret_cast<const uint2*>(first + i * row_length + b_column[0]);
        words[0][i] = both.x, words[1][i] = both.y;
      }
    }
  }

  // Between the order of the columns and that of the strips, either way.
  DEVICE float4 reordered(float4 v) const { return gated ? float4{v.x, v.z, v.y, v.w} : v; }
};

// values[2j + e] is row 8j + 2t + e.
DEVICE int row_of(int index) { return index / 2 * 8 + lane_id() % 4 * 2 + index % 2; }

// values += B shrunk, in the order of the strips. `words` has the first chunk's weights, and each fetches the next's.
DEVICE void multiply(Values& values, u32 (&words)[2][4], const Strips& strips, const half* b, int row_length,
                     const RankChunk* chunks, int rows) {
#pragma unroll 1
  for (int chunk = 0; chunk < max(strips.chunks[0], strips.chunks[1]); ++chunk) {
    half2 a[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = __byte_perm(words[i / 4][i & 2], words[i / 4][(i & 2) + 1], i % 2 ? 0x7632 : 0x5410);
    strips.fetch(words, b, row_length, chunk + 1);
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j)
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        if (8 * j >= rows || chunk >= strips.chunks[s]) continue;
        const RankChunk& own = chunks[strips.first_chunk[s] + chunk];
        const uint2 shrunk = own.values[8 * j + lane_id() / 4][lane_id() % 4];
        float product[4] = {};
        mma(product, a[s], shrunk.x, shrunk.y);
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const float scale = own.scales[row_of(2 * j + e)];
          float4& value = values[2 * j + e];
          float &first = s ? value.z : value.x, &second = s ? value.w : value.y;
          first = fmaf(product[e], scale, first), second = fmaf(product[2 + e], scale, second);
        }
      }
  }
}

RESIDENT_KERNEL(THREADS, 2) lora_expand(const float4* shrunk, int shrink_blocks, int max_blocks, int inputs,
                                        const half* b, const Factor* factors, int parts, int max_rank, int width0,
                                        int width1, int width2, int width3, const Segment* segments, const int* order,
                                        const float* sums, int outputs, int epilogue, void* out) {
  extern __shared__ __align__(16) RankChunk chunks[];
  __shared__ u32 rows[SEGMENT_ROWS];
  const SegmentShare share = SegmentShare::of(segments, factors, parts);
  const Runs columns = Runs::of(width0, width1, width2, width3);
  const Runs b_columns = padded_columns(width0, width1, width2, width3);
  const bool gated = is_gated(epilogue);
  const int units = gated ? ceil_div(2 * width0, WARP_COLUMNS) : b_columns.total / WARP_COLUMNS;
  const int run = ceil_div(units, share.blocks * WARPS) * WARPS;
  const int first = share.block * run, stop = min(first + run, units);
  const int count = first < stop ? share.segment.rows : 0;
  if (threadIdx.x < count) rows[threadIdx.x] = order[share.segment.first + threadIdx.x];
  b += size_t(max(share.segment.slot, 0)) * max_rank * b_columns.total;

  int unit = first + uniform_warp_id();
  Strips strips = Strips::of(unit, gated, columns, b_columns, share.chunks, outputs);
  u32 words[2][4] = {};
  if (unit < stop) strips.fetch(words, b, b_columns.total, 0);
  __syncthreads();
  wait_for_inputs();
  let_next_start();
  if (count == 0 || (sums == out && share.chunks.total == 0)) return;

  Values values = {};
  const auto for_own_rows = [&](auto use) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      if (row_of(i) >= count) break;
      use(i, size_t(rows[row_of(i)]) * u32(outputs) + u32(strips.quad.column));
    }
  };
  if (unit < stop) strips.quad.load(values, sums, for_own_rows);

  const int shrink_share = shrink_blocks / share.segment.total;
  const int first_part = gated ? 0 : b_columns.part_at(first * WARP_COLUMNS);
  const int last_part = gated ? 1 : b_columns.part_at((stop - 1) * WARP_COLUMNS);
  add_splits(chunks, share.chunks.start(first_part), share.chunks.stop(last_part),
             reinterpret_cast<const Shrunk*>(shrunk) + share.index * shrink_share,
             splits_of(min(shrink_share, max_blocks), share.chunks.total, inputs), count);
  __syncthreads();

#pragma unroll 1
  while (unit < stop) {
#pragma unroll
    for (float4& value : values) value = strips.reordered(value);
    multiply(values, words, strips, b, b_columns.total, chunks, count);
#pragma unroll
    for (float4& value : values) value = strips.reordered(value);
    strips.quad.finish(values, epilogue, out, for_own_rows);
    if ((unit += WARPS) >= stop) break;
    strips = Strips::of(unit, gated, columns, b_columns, share.chunks, outputs);
    strips.fetch(words, b, b_columns.total, 0);
    strips.quad.load(values, sums, for_own_rows);
  }
}
