// A stage of wide_attention.cu's ring: KEYS tokens of a page, on their way from the cache to the tensor cores.
// Each warp copies and reads only its own channels, so it waits for no other, and no code is dequantized by two warps.
//
//   stage  [WARPS][SHARE_BYTES], and with LATENT, the turned keys: half [KEYS][TURNED], swizzled
//   share  16-bit:  half [ROLES][KEYS][WARP_CHANNELS], swizzled
//          packed:  codes u16 [ROLES][WARP_CHUNKS][KEYS][8], ranges fp16 [2][KEYS][2],
//                   and unless LATENT, centres fp16 [2][WARP_CHANNELS], of the page and of position 0
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/wide.cuh"

constexpr int KEYS = 16, STEPS = WARP_CHANNELS / 16;
constexpr int VALUES = ROLES - 1;  // their place in a record

// A fragments for 16 channels at a time: K, or with `transposed`, V^T.
using Fragments = half2[STEPS][4];

DEVICE void read_rows(Fragments& a, const u8* rows, bool transposed) {
  const int lane = lane_id();
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    if (transposed)
      load_matrices_transposed(a[step], rows + swizzled(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2, 128));
    else
      load_matrices(a[step], rows + swizzled(lane % 16, 2 * step + lane / 16, 128));
  }
}

// In each of these, `key` is the stage's first position, and its tokens from `written` on may hold anything.
#if KV_BITS == 16

constexpr int SHARE_BYTES = ROLES * KEYS * 128;

DEVICE void fetch_share(u8* share, const u8* record, const KvHead&, int key, int written) {
  const int first = lane_id() / 8, chunk = lane_id() % 8;
  const u8* from = opaque(record + (key % PAGE_TOKENS + first) * HEAD_BYTES + warp_id() * 128 + chunk * 16);
#pragma unroll
  for (int row = 0; row < ROLES * KEYS; row += 4)
    copy_async_or_zero(share + swizzled(first + row % 8, chunk, 128) + row / 8 * 8 * 128,
                       from + (row / KEYS * PAGE_TOKENS + row % KEYS) * HEAD_BYTES, row % KEYS < written - first);
}

DEVICE void read_keys(Fragments& a, const u8* share, int, int) { read_rows(a, share, false); }
DEVICE void read_values(Fragments& a, const u8* share, int) { read_rows(a, share + VALUES * KEYS * 128, true); }

#else

constexpr int WARP_CHUNKS = CHUNKS / WARPS, CODE_BYTES = WARP_CHUNKS * KEYS * 16;
constexpr int SHARE_RANGES = ROLES * CODE_BYTES, SHARE_CENTRES = SHARE_RANGES + 2 * KEYS * 4;
constexpr int SHARE_BYTES = SHARE_CENTRES + (LATENT ? 0 : 2 * 128);

DEVICE void fetch_share(u8* share, const u8* record, const KvHead& kv, int key, int) {
  const int lane = lane_id(), token = key % PAGE_TOKENS;
  const u8* from = opaque(record + code_offset(0, warp_id() * WARP_CHUNKS + lane / 16, token + lane % 16));
#pragma unroll
  for (int i = 0; i < ROLES * WARP_CHUNKS; i += 2)
    copy_async(share + i * KEYS * 16 + lane * 16, from + code_offset(i / WARP_CHUNKS, i % WARP_CHUNKS, 0));
  // Four lanes for each role's ranges, and then eight for each centre.
  const void* more = record + range_offset(lane / 4, token + lane % 4 * 4);
  if (!LATENT && lane >= 8) more = kv.centre(lane < 16 ? 1 + key / PAGE_TOKENS : 0) + warp_id() * 64 + lane % 8 * 8;
  if (lane < (LATENT ? 4 : key ? 16 : 24)) copy_async(share + SHARE_RANGES + lane * 16, more);
}

DEVICE u32 share_range(const u8* share, int role, int token, int written) {
  const u32 range = reinterpret_cast<const u32*>(share + SHARE_RANGES)[role * KEYS + token];
  return token < written ? range : 0;
}

// `dequantizers` are for each eight of the tokens.
DEVICE void read_codes(Fragments& a, const u8* codes, const Dequantizer (&dequantizers)[2], bool transposed) {
  u32 words[4];  // the two eights, of one chunk and then of the next
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const u8* row = codes + 2 * step / FIELDS * KEYS * 16 + lane_id() * 16;
    if (step % FIELDS == 0) transposed ? load_matrices_transposed(words, row) : load_matrices(words, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int eight = transposed ? i / 2 : i % 2, run = 2 * step + (transposed ? i % 2 : i / 2);
      a[step][i] = dequantizers[eight](words[run / FIELDS % 2 * 2 + eight], run % FIELDS);
    }
  }
}

DEVICE void read_keys(Fragments& a, const u8* share, int key, int written) {
  const int lane = lane_id();
  const u32 low = share_range(share, 0, lane / 4, written), high = share_range(share, 0, lane / 4 + 8, written);
  read_codes(a, share, {{low, low}, {high, high}}, false);
  if constexpr (LATENT) return;
  const u8* centre = share + SHARE_CENTRES + (key + lane % 16 ? 0 : 128) + lane / 16 * 16;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    half2 centres[4];
    load_matrices(centres, centre + step * 32);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[step][i] = with_centre(a[step][i], centres[i]);
  }
}

DEVICE void read_values(Fragments& a, const u8* share, int written) {
  const auto range = [&](int token) { return share_range(share, VALUES, lane_id() % 4 * 2 + token, written); };
  read_codes(a, share + VALUES * CODE_BYTES, {{range(0), range(1)}, {range(8), range(9)}}, true);
}

#endif

constexpr int STAGE_TURNED = WARPS * SHARE_BYTES, WIDE_STAGE_BYTES = STAGE_TURNED + LATENT * KEYS * TURNED * 2;

// Start a warp copying its part of a stage. Of the turned keys, that is two tokens.
DEVICE void fetch_stage(u8* stage, const KvHead& kv, int key, int written) {
  const u8* record = kv.record(key / PAGE_TOKENS, RECORD_BYTES);
  fetch_share(stage + warp_id() * SHARE_BYTES, record, kv, key, written);
  if (LATENT && lane_id() < 16) {
    const int token = 2 * warp_id() + lane_id() / 8, chunk = lane_id() % 8;
    const u8* from = record + RECORD_BYTES - TURNED_BYTES + (key % PAGE_TOKENS + token) * 128 + chunk * 16;
    copy_async_or_zero(stage + STAGE_TURNED + swizzled(token, chunk, 128), from, token < written);
  }
}
