// Begin a step: look up each row's token, set its residual to that token's embedding times `factor`, and
// enter the step's new pages in the page table.
//
//   tokens     i32  [slots][session_len]   the sampler of the step before may have written the newest
//   drafts     i32  [counts->drafts]       they go into `tokens` too, where the penalties count them
//   given      i32  [rows]                 the rows' tokens, or null to look them up
//   embedding  records (records.cuh) from token `first` on, so that a tied output head is the same memory
//   scales     f32  [strips][16]           with CHANNEL_SCALES
//   residual   f32  [rows][hidden]         zeros for a token outside [own_start, own_stop), which another rank has
//
// Work: a block for each row, and four threads for each record. A row has at most a new page in each of two pools.
#include "common/batch.cuh"
#include FORMAT

constexpr int THREADS = 256;
constexpr int REGISTER_INPUTS = QUANTIZED_INPUT ? 4 : 2, RECORD_INPUTS = Record::K / 2 * REGISTER_INPUTS;

// Write a channel's weights in one record, up to `inputs` of them. Four threads stand for the lanes that hold them.
DEVICE void expand(const u8* record, int channel, float scale, float* out, int inputs) {
  RecordReader reader;
  reader.lane = channel % STRIP / 2 * 4 + threadIdx.x % 4;
  const bool odd = channel % 2;
  half2 held[Record::K / 8];
  float factors[Record::K / 16];
#pragma unroll
  for (int tile = 0; tile < Record::K / 16; ++tile) {  // every load comes before the first store
    half2 a[4];
    reader.fragment<false>(a, record, tile);
    held[2 * tile] = odd ? a[1] : a[0], held[2 * tile + 1] = odd ? a[3] : a[2];
    factors[tile] = GROUP_SCALES ? scale * (odd ? reader.scales.y : reader.scales.x) : scale;
  }
#pragma unroll
  for (int i = 0; i < Record::K / 8; ++i) {
    const int k = (4 * i + threadIdx.x % 4) * REGISTER_INPUTS;
    if (k >= inputs) break;
    const float2 pair = unpack(held[i]);
#pragma unroll
    for (int j = 0; j < REGISTER_INPUTS; ++j)
      out[k + j] = factors[i / 2] * (QUANTIZED_INPUT ? int(held[i] << (24 - 8 * j)) >> 24 : j ? pair.y : pair.x);
  }
}

KERNEL(THREADS) gather(const Counts* counts, const Row* rows, const PageWrite* page_writes, const int* drafts,
                       int* tokens, int session_len, const int* given, const u8* embedding, const float* scales,
                       int first, int own_start, int own_stop, int hidden, float factor, int* pages, float* residual) {
  const int index = blockIdx.x;
  wait_for_inputs();
  let_next_start();
  if (index >= counts->rows) return;
  const int write = 2 * index + threadIdx.x;
  if (threadIdx.x < 2 && write < counts->page_writes) pages[page_writes[write].index] = page_writes[write].page;

  const Row row = rows[index];
  int* held = tokens + size_t(row.slot) * session_len + row.position;
  const int draft = draft_of(counts, drafts, index);
  if (draft >= 0 && threadIdx.x == 0) *held = draft;
  const int token = given ? given[index] : draft >= 0 ? draft : *held;
  float* out = residual + size_t(index) * hidden;
  if (token < own_start || token >= own_stop) {
    for (int k = threadIdx.x; k < hidden; k += THREADS) out[k] = 0;
    return;
  }
  const int channel = token - first, records = ceil_div(hidden, RECORD_INPUTS);
  const u8* strip = embedding + size_t(channel / STRIP) * records * Record::BYTES;
  const float scale = CHANNEL_SCALES ? factor * scales[channel] : factor;
#pragma unroll 1
  for (int record = threadIdx.x / 4; record < records; record += THREADS / 4)
    expand(strip + record * Record::BYTES, channel, scale, out + record * RECORD_INPUTS, hidden - record * RECORD_INPUTS);
}
