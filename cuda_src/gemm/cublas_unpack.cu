// Dequantize a slab of a matrix, from records to rows of 16-bit weights, for cuBLAS. Bound by writing them.
//
//   weights  records (records.cuh), from the slab's first on. A strip has `strip_records` of them.
//   scales   f32   [strips][16]   with CHANNEL_SCALES. Each is divided by `largest_scale`, which cuBLAS puts back.
//   out      half  [strips * 16][records * Record::K]
//
// Work: a warp for each record. Its fragments pass through shared memory, so that it stores whole lines.
#include FORMAT

constexpr int WARPS = 8, THREADS = 32 * WARPS, ROW_BYTES = Record::K * 2, ROW_CHUNKS = ROW_BYTES / 16;

KERNEL(THREADS) cublas_unpack(const u8* weights, int strip_records, int strips, int records, const float* scales,
                              float largest_scale, half* out) {
  __shared__ __align__(128) u8 tiles[WARPS][STRIP * ROW_BYTES];
  const int index = blockIdx.x * WARPS + warp_id(), strip = index / records, record = index % records;
  if (strip >= strips) return;
  const u8* from = weights + (size_t(strip) * strip_records + record) * Record::BYTES;
  u8* tile = tiles[warp_id()];

  RecordReader reader;
  half2 a[Record::K / 16][4];
#pragma unroll
  for (int step = 0; step < Record::K / 16; ++step) reader.fragment<true>(a[step], from, step);
  float factors[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    factors[i] = CHANNEL_SCALES ? scales[strip * STRIP + lane_id() / 4 * 2 + i] / largest_scale : 1;
#pragma unroll
  for (int i = 0; i < Record::K / 4; ++i) {
    const half2 pair = a[i / 4][i % 4];
    const float2 values = unpack(pair);
    u8* chunk = tile + swizzled(lane_id() / 4 + i % 2 * 8, i / 2, ROW_BYTES);
    reinterpret_cast<half2*>(chunk)[lane_id() % 4] =
        CHANNEL_SCALES ? pack(values.x * factors[i % 2], values.y * factors[i % 2]) : pair;
  }
  __syncwarp();

#pragma unroll
  for (int i = 0; i < STRIP * ROW_CHUNKS; i += 32) {
    const int row = (i + lane_id()) / ROW_CHUNKS, chunk = lane_id() % ROW_CHUNKS;
    const size_t channel = strip * STRIP + row % 8 * 2 + row / 8;
    reinterpret_cast<uint4*>(out)[(channel * records + record) * ROW_CHUNKS + chunk] =
        *reinterpret_cast<const uint4*>(tile + swizzled(row, chunk, ROW_BYTES));
  }
}
