// The GEMM of gemm.cu on Hopper's wgmma, with the same arguments and the same records. Bound by reading W up to about
// 70 tokens, and by the tensor cores from there.
//
// Weights are the A operand, dequantized into registers, as in vLLM's Machete. Each warp of a warpgroup gives
// one of its own strips as 16 of the 64 rows. The tokens are B, which wgmma reads from the stage.
//
// Work:   whole tiles, and then Stream-K (stream_k.cuh). Every warp takes all of the tile's tokens.
//         A record is multiplied in groups of two products. While one group runs, the warp starts a share of its
//         copies and dequantizes the next, so the tensor cores wait for neither:
//
//             warp           | dequantize 1 | fetch | dequantize 2 | fetch | dequantize 3 |
//             tensor cores   |-- group 0 ---|------ group 1 -------|------ group 2 -------|
//
// Shared: a ring of stages (stages.cuh), with the inputs in panels. One barrier frees the stage before and shows the
//         stage after. It comes in mid-record, so the products run on from one record into the next.
// Early:  the ring's first weights are fetched before the wait, unless a router selects them.
// Needs:  what gemm.cu does, and 16-bit inputs.
#include "common/wgmma.cuh"
#include "gemm/stages.cuh"

constexpr int AHEAD = STAGES - 1;
using Fetcher = StageFetcher<PANEL_ROW_BYTES, PANEL_ALIGNMENT, AHEAD>;

constexpr int GROUP_STEPS = 2 / WARP_STRIPS, GROUPS = Record::K / 16 / GROUP_STEPS;  // a step is 16 inputs
constexpr int PANEL_STEPS = PANEL_ROW_BYTES / 32;
static_assert(TOKEN_WARPS == 1 && STRIP_WARPS % 4 == 0 && !QUANTIZED_INPUT && AHEAD >= 2 && GROUPS >= 2);

// Wait until all but the newest PENDING stages have landed, for every warp and for wgmma.
template <int PENDING>
DEVICE void wait_for_stages() {
  wait_copies<PENDING>();
  fence_proxy();
  __syncthreads();
}

// A block's way through its records, up to `stop`.
struct Pipeline {
  u8* ring;
  Fetcher& fetcher;
  u32 record, stop;
  int stage = 0, free_stage = AHEAD;

  // The share of the fetching that is done while this group runs. By group 1, the warp's wait has covered the last
  // group of the record before. The weights go first, since they come from further away. A record of only two groups
  // does it all in its last.
  DEVICE void refill(int group) {
    const auto in = [&](int wanted) { return group == min(wanted, GROUPS - 1); };
    const bool fetches = record + AHEAD < stop;
    u8* to = ring + free_stage * Fetcher::STAGE_BYTES;
    if (in(1)) wait_for_stages<AHEAD - 2>();  // the next has landed, and every warp has left the one before
    if (in(1) && fetches) fetcher.fetch_weights(to);
    if (in(1) && !fetches) let_next_start();
    if (in(2) && fetches) fetcher.fetch_inputs(to);
    if (in(2)) commit_copies();
    if (in(3) && fetches) fetcher.advance();
  }

  // Start sums += W * x^T for one record and the first TILES tiles of tokens. Its last group is left running.
  template <int TILES>
  DEVICE void multiply_record(Sums& sums, int warp_strip) {
    const u8* landed = ring + stage * Fetcher::STAGE_BYTES;
    const Descriptor<> x = describe(landed);
    RecordReader readers[WARP_STRIPS];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      half2 a[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int s = i % WARP_STRIPS, step = group * GROUP_STEPS + i / WARP_STRIPS;
        readers[s].template fragment<true>(a[i], landed + X_BYTES + (warp_strip + s) * Record::BYTES, step);
      }
      wgmma_fence(a);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int s = i % WARP_STRIPS, step = group * GROUP_STEPS + i / WARP_STRIPS;
        const int offset = step / PANEL_STEPS * Fetcher::PANEL_BYTES + step % PANEL_STEPS * 32;
        wgmma(reinterpret_cast<float(&)[TILES][4]>(sums[s]), a[i], x + offset);
      }
      wgmma_commit();
      refill(group);
      wgmma_wait<1>();  // the group before, whose registers the next one may take
    }
  }

  template <int TILES>
  DEVICE void multiply_until(u32 end, Sums& sums, int warp_strip) {
    wgmma_fence(sums);
#pragma unroll 1
    do {
      multiply_record<TILES>(sums, warp_strip);
      free_stage = stage;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    } while (++record < end);
    wgmma_wait<0>(sums);
  }
};

RESIDENT_KERNEL(THREADS, RESIDENT) gemm_wgmma(const half* x, const u8* weights, const float* bias, int tokens,
                                              int inputs, int outputs, int epilogue, void* out, int whole,
                                              float* partials, u32* counters, const float* scales,
                                              const float* token_scales, const ExpertTile* expert_tiles) {
  extern __shared__ __align__(PANEL_ALIGNMENT) u8 shared[];
  Shape shape = {tokens, inputs, outputs, nullptr, u32(ceil_div(tokens, BLOCK_TOKENS))};
  Fetcher fetcher = {x, weights, shape};
  const auto [partition, start, stop] = start_block(shared, fetcher, shape, whole, expert_tiles);
  const u32 records = shape.records();
  const int warp_strip = uniform_warp_id() * WARP_STRIPS;

  Pipeline pipeline = {shared, fetcher, start, stop};
  wait_for_stages<AHEAD - 1>();
#pragma unroll 1
  while (pipeline.record < stop) {
    const u32 tile = pipeline.record / records, end = min(stop, (tile + 1) * records);
    // Many expert tiles are half empty, and take products of half the width. Smaller tiles are bound by memory.
    // The shuffle tells the assembler that a warp agrees on the branch.
    constexpr int SHORT_TILES = WARP_TILES == 16 ? 8 : WARP_TILES;
    const bool is_short = SHORT_TILES < WARP_TILES &&
        __shfl_sync(ALL_LANES, shape.rows(partition.first_tile + tile).tokens, 0) <= 8 * SHORT_TILES;
    Sums sums = {};
    if (is_short) pipeline.multiply_until<SHORT_TILES>(end, sums, warp_strip);
    else pipeline.multiply_until<WARP_TILES>(end, sums, warp_strip);
    finish_tile(sums, shape, partition, end - 1, warp_strip, 0,
                {bias, scales, token_scales, epilogue, out, partials, counters});
  }
}
