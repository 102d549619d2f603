// The first half of LoRA's segmented matmul: scale * A x for each row, by its own adapter. Bound by latency in a
// decode step, and by reading x in a long prefill.
//
//   x        half    [rows][inputs]   or null, to take RMSNorm(residual) * gain in its place
//   a        half    [slots][parts][max_rank][padded inputs]
//   b        half    as in lora_expand.cu, for which it is prefetched
//   factors  Factor  [slots][parts]
//   shrunk   Shrunk  [blocks]         sums over one split, in fp32. The expand adds up the splits.
//
// Work:    as segments.cuh says, with at most `max_blocks` to a segment. A block's warps take turns of 32 inputs, and
//          add up in warp order. Fragments come straight from memory: lane t of a quad has inputs 8t to 8t + 7 of
//          both operands, which serve two mmas.
// Overlap: all of its work comes before its wait, beside the end of the base matmul. The matmul lets it start only
//          after its own wait, so every earlier kernel has ended and flushed its writes: x is complete, and the last
//          expand has read `shrunk`. x is read from L2, since L1 may be stale. It lets the expand start at once, to
//          read its tables and weights, and waits only so that the expand's wait covers the matmul.
// Needs:   inputs % 8 == 0, a block for each group of each segment, and that the kernel before neither writes x nor
//          is an expand. Reference: gpu/cpu/lora.py.
#include "common/norm.cuh"
#include "lora/segments.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
static_assert(SPLIT_INPUTS == 32 * WARPS);

using Sums = float[GROUP_CHUNKS][ROW_TILES][4];

// The block's rows of the input.
struct Inputs {
  const half* x;
  const float *residual, *gain;
  int width;

  DEVICE static Floats8 floats(const float* values) {
    const float4 low = load_coherent(reinterpret_cast<const float4*>(values));
    const float4 high = load_coherent(reinterpret_cast<const float4*>(values) + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // The whole warp takes one row.
  DEVICE float norm_scale(int row, float epsilon) const {
    float squares = 0;
#pragma unroll 1
    for (int first = 8 * lane_id(); first < width; first += 4 * 256) {
      Floats8 held[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + 256 * i < width) held[i] = floats(residual + size_t(row) * width + first + 256 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i) squares = add_squares(squares, held[i]);
    }
    return inverse_rms(warp_reduce(squares, Sum()), width, epsilon);
  }

  DEVICE uint4 plain(int row, int k) const {
    const float4 v = load_coherent(reinterpret_cast<const float4*>(x + size_t(row) * width + k));
    return {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
  }

  DEVICE uint4 normed(int row, int k, float scale) const {
    return normalised(floats(residual + size_t(row) * width + k), scale, *reinterpret_cast<const Floats8*>(gain + k));
  }
};

// Ask L2 for the first `lines` of some rows. `stride` threads share them, of which this block's begin at `first`.
DEVICE void prefetch_rows(const half* start, int rows, int row_length, int lines, int first, int stride) {
#pragma unroll 1
  for (int i = first + threadIdx.x; i < rows * lines; i += stride)
    prefetch(start + size_t(i / lines) * row_length + i % lines * COLUMN_STEP);
}

// sums += A x over inputs [start, stop), for this warp's turns. `a_rows` is where each chunk begins in `a`.
DEVICE void multiply(Sums& sums, const half* a, const int (&a_rows)[GROUP_CHUNKS], int chunks, const Inputs& inputs,
                     const int* rows, const float* norm_scales, int count, int start, int stop) {
  const int g = lane_id() / 4, row_length = padded(inputs.width);
#pragma unroll 1
  for (int turn = start + 32 * warp_id(); turn < stop; turn += SPLIT_INPUTS) {
    const int k = turn + 8 * (lane_id() % 4);
    uint4 weights[GROUP_CHUNKS][2] = {}, values[ROW_TILES] = {};
#pragma unroll
    for (int i = 0; i < 2 * GROUP_CHUNKS; ++i)
      if (const size_t row = a_rows[i / 2] + 8 * (i % 2) + g; i / 2 < chunks)
        weights[i / 2][i % 2] = *reinterpret_cast<const uint4*>(a + row * row_length + k);
    const int live = k < stop ? count - g : 0;
    if (inputs.x) {
#pragma unroll
      for (int j = 0; j < ROW_TILES; ++j)
        if (8 * j < live) values[j] = inputs.plain(rows[8 * j + g], k);
    } else {
#pragma unroll
      for (int j = 0; j < ROW_TILES; ++j)
        if (8 * j < live) values[j] = inputs.normed(rows[8 * j + g], k, norm_scales[8 * j + g]);
    }
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j)
#pragma unroll
      for (int c = 0; c < GROUP_CHUNKS; ++c) {
        if (8 * j >= count || c >= chunks) continue;
        const uint4 upper = weights[c][0], lower = weights[c][1];
        mma(sums[c][j], {upper.x, lower.x, upper.y, lower.y}, values[j].x, values[j].y);
        mma(sums[c][j], {upper.z, lower.z, upper.w, lower.w}, values[j].z, values[j].w);
      }
  }
}

RESIDENT_KERNEL(THREADS, 3) lora_shrink(const half* x, const float* residual, const float* gain, float epsilon,
                                        int inputs, const half* a, const half* b, const Factor* factors, int parts,
                                        int max_rank, int width0, int width1, int width2, int width3,
                                        const Segment* segments, const int* order, int max_blocks, float4* shrunk) {
  __shared__ int rows[SEGMENT_ROWS];
  __shared__ float norm_scales[SEGMENT_ROWS], scales[GROUP_CHUNKS];
  __shared__ __align__(16) float warp_sums[WARPS][SEGMENT_ROWS][GROUP_RANKS + 4];  // the spare four spread the banks
  let_next_start();
  prefetch(factors);  // of the first few slots, while the segment that names ours is read
  const SegmentShare share = SegmentShare::of(segments, factors, parts);
  const int slot = share.segment.slot, count = share.segment.rows;
  const int splits = splits_of(min(share.blocks, max_blocks), share.chunks.total, inputs);
  const int first_chunk = share.block / splits * GROUP_CHUNKS, split = share.block % splits;
  const int chunks = min(share.chunks.total - first_chunk, GROUP_CHUNKS), turns = ceil_div(inputs, SPLIT_INPUTS);
  const int start = split * turns / splits * SPLIT_INPUTS;
  const int stop = min((split + 1) * turns / splits * SPLIT_INPUTS, inputs);
  // An adapter's later segments find its weights in L2.
  const bool leads = slot != BASE && (share.index == 0 || segments[share.index - 1].slot != slot);

  int a_rows[GROUP_CHUNKS] = {};
#pragma unroll
  for (int c = 0; c < GROUP_CHUNKS; ++c) {
    if (c >= chunks) continue;
    const int part = share.chunks.part_at(first_chunk + c);
    a_rows[c] = (slot * parts + part) * max_rank + (first_chunk + c - share.chunks.start(part)) * CHUNK_RANKS;
    if (threadIdx.x == 0) scales[c] = factors[slot * parts + part].scale;
    const half* first = a + size_t(a_rows[c]) * padded(inputs) + start;
    if (leads) prefetch_rows(first, CHUNK_RANKS, padded(inputs), ceil_div(stop - start, COLUMN_STEP), 0, THREADS);
  }
  const Runs columns = padded_columns(width0, width1, width2, width3);
#pragma unroll 1
  for (int part = 0; leads && part < parts; ++part)
    prefetch_rows(b + size_t(slot) * max_rank * columns.total + columns.start(part),
                  share.chunks.length(part) * CHUNK_RANKS, columns.total, columns.length(part) / COLUMN_STEP,
                  share.block * THREADS, share.blocks * THREADS);

  if (chunks > 0) {
    const Inputs input = {x, residual, gain, inputs};
    if (threadIdx.x < count) rows[threadIdx.x] = order[share.segment.first + threadIdx.x];
    __syncthreads();
#pragma unroll 1
    for (int row = warp_id(); !x && row < count; row += WARPS)
      if (const float scale = input.norm_scale(rows[row], epsilon); lane_id() == 0) norm_scales[row] = scale;
    __syncthreads();
    Sums sums = {};
    multiply(sums, a, a_rows, chunks, input, rows, norm_scales, count, start, stop);
#pragma unroll
    for (int i = 0; i < GROUP_CHUNKS * ROW_TILES * 4; ++i) {
      const int c = i / 4 / ROW_TILES, j = i / 4 % ROW_TILES, row = 8 * j + 2 * (lane_id() % 4) + i % 2;
      const int rank = CHUNK_RANKS * c + 8 * (i / 2 % 2) + lane_id() / 4;
      if (8 * j < count) warp_sums[warp_id()][row][rank] = sums[c][j][i % 4];
    }
    __syncthreads();
  }

#pragma unroll 1
  for (int i = threadIdx.x; i < count * 4 * chunks; i += THREADS) {
    const int row = i / (4 * chunks), quad = i % (4 * chunks);
    float4 sum = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum = sum + reinterpret_cast<const float4*>(warp_sums[warp][row])[quad];
    reinterpret_cast<Shrunk*>(shrunk)[blockIdx.x].at[row][quad] = sum * scales[quad / 4];
  }
  wait_for_inputs();
}
