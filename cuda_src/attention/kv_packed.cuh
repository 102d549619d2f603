// The 8-bit and 4-bit formats of the KV cache. kv_cache.cuh includes it, and says what a format provides.
// Mirrored in gpu/cpu/packed_kv.py.
//
// Heads are stored after a Hadamard rotation, hadamard(head * scale), which spreads outlier channels over the head,
// as in QuaRot (Ashkboos et al., 2024, arXiv:2404.00456). Queries take the inverse scale, which leaves scores as they
// were, and attention's output is rotated back at the end. A key is centred first: what the keys of its page have in
// common is subtracted, and added back when it is read.
//
//   record   codes   u16   [2][CHUNKS][PAGE_TOKENS][8]   keys, then values. Field j of element e of chunk c
//                                                        is channel 8 * (FIELDS * c + j) + e.
//            ranges  fp16  [2][PAGE_TOKENS][2]           value = code * step + least
//   scales   f32   [kv_heads][4][SIZE]                   by Role
//   centres  fp16  [kv_heads][1 + slot_pages][SIZE]      for position 0, then for each page of a request
//
// With that order of channels, masking one field out of what ldmatrix returns gives a B fragment, for keys
// and for transposed values alike. Attention multiplies in fp16 in every build: bf16 cannot hold an 8-bit code
// beside a magic number, and the scales bring all values near 1.
#pragma once

constexpr int TOP_CODE = (1 << KV_BITS) - 1, FIELDS = 16 / KV_BITS, CHUNKS = (SIZE / 8 + FIELDS - 1) / FIELDS;
constexpr int RANGES = ROLES * CHUNKS * PAGE_TOKENS * 16, RECORD_BYTES = RANGES + ROLES * PAGE_TOKENS * 4 + TURNED_BYTES;
constexpr int STAGE_BYTES = RECORD_BYTES + 2 * SIZE_BYTES;  // then the centre of position 0, and the page's
constexpr bool TILE_BF16 = false;

DEVICE int code_offset(int role, int chunk, int token) { return ((role * CHUNKS + chunk) * PAGE_TOKENS + token) * 16; }
DEVICE int range_offset(int role, int token) { return RANGES + (role * PAGE_TOKENS + token) * 4; }

// ---- The basis

DEVICE float clamped(float x, float limit) { return fminf(fmaxf(x, -limit), limit); }

// A value that is not finite spreads NaN over its head, so that it reaches the logits and ends the request.
DEVICE void to_cache_basis(Slice& x, const KvHead& kv, int role, int part) {
  const Slice scale = load_float_slice(kv.scale(role), part);
#pragma unroll
  for (int i = 0; i < 16; ++i) x.at[i] = clamped(x.at[i] * scale.at[i], 1e30f) + x.at[i] * 0;
  hadamard<HEAD_THREADS>(x.at);
}

// LANES neighbouring lanes share the head, and take its channels in turn, RUN at a time.
template <int LANES, int RUN, int OWN>
DEVICE void from_cache_basis(float (&x)[OWN], const KvHead& kv) {
  struct alignas(4 * RUN) Run { float at[RUN]; };
  hadamard<LANES>(x);
  if (is_idle(lane_id() % LANES * RUN / 16)) return;
#pragma unroll
  for (int run = 0; run < OWN / RUN; ++run) {
    const Run scale = reinterpret_cast<const Run*>(kv.scale(OUTPUT))[run * LANES + lane_id() % LANES];
#pragma unroll
    for (int i = 0; i < RUN; ++i) x[run * RUN + i] *= scale.at[i];
  }
}

// ---- Quantizing

constexpr float LARGEST = 16384;  // a whole range, with a centre on top, then stays inside fp16
// Sixteen levels do better if they clip the extremes a little, and are then fitted by least squares.
constexpr float MARGIN = KV_BITS == 4 ? 0.3f : 0;
constexpr int FITS = KV_BITS == 4 ? 2 : 0;

struct Range {
  float step, least;

  DEVICE float code(float x) const {
    return fminf(fmaxf(rintf((x - least) * (step > 1e-20f ? 1 / step : 0)), 0), TOP_CODE);
  }
};

DEVICE float head_mean(float own_sum) {
  return warp_reduce<HEAD_THREADS>(is_idle(lane_id() % HEAD_THREADS) ? 0 : own_sum, Sum()) / SIZE;
}

DEVICE Range fit_range(const Slice& x) {
  float low = x.at[0], high = x.at[0], sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) low = fminf(low, x.at[i]), high = fmaxf(high, x.at[i]), sum += x.at[i];
  if (is_idle(lane_id() % HEAD_THREADS)) low = LARGEST, high = -LARGEST;
  low = -warp_reduce<HEAD_THREADS>(-low, Max()), high = warp_reduce<HEAD_THREADS>(high, Max());
  const float mean = head_mean(sum), step = (high - low) / (TOP_CODE + 2 * MARGIN);

  Range range = {step, low + MARGIN * step};
#pragma unroll 1
  for (int fit = 0; fit < FITS; ++fit) {
    float codes = 0, squares = 0, products = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float code = range.code(x.at[i]);
      codes += code, squares += code * code, products += code * (x.at[i] - mean);
    }
    const float mean_code = head_mean(codes), variance = head_mean(squares) - mean_code * mean_code;
    const float covariance = head_mean(products);
    range.step = variance > 0 ? covariance / variance : 0;
    range.least = mean - range.step * mean_code;
  }
  return range;
}

DEVICE void store_token(const KvHead& kv, Slice x, int role, int position, int part, bool live) {
  const int page = position / PAGE_TOKENS, token = position % PAGE_TOKENS;
  Slice centre = {};
  if (role == KEY && !LATENT) centre = load_slice<false>(kv.centre(position ? 1 + page : 0), part);
  const float nan_or_zero = x.at[0] * 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) x.at[i] = clamped(x.at[i] - centre.at[i], LARGEST);

  const Range exact = fit_range(x);
  const u32 stored = pack<false>(exact.step, exact.least + nan_or_zero);
  const Range range = {unpack_fp16(stored).x, unpack_fp16(stored).y};
  u8* record = kv.record(page, RECORD_BYTES);
  if (live && part == 0) *reinterpret_cast<u32*>(record + range_offset(role, token)) = stored;

  // Neighbouring lanes each hold one field of a chunk, or two if the head is NARROW.
  constexpr int SIDES = NARROW ? 2 : 1, LANES = FIELDS / SIDES;
#pragma unroll
  for (int first = 0; first < 2; first += SIDES) {
    int words[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      u32 fields = 0;
#pragma unroll
      for (int side = first; side < first + SIDES; ++side) {
        const u32 pair = u32(range.code(x.at[8 * side + 2 * w])) | u32(range.code(x.at[8 * side + 2 * w + 1])) << 16;
        fields |= pair << u32(chunk_index(part, side)) % FIELDS * KV_BITS;
      }
      words[w] = warp_reduce<LANES>(is_idle(part) ? 0 : int(fields), [](int a, int b) { return a | b; });
    }
    if (live && part % LANES == 0 && !is_idle(part))
      *reinterpret_cast<int4*>(record + code_offset(role, chunk_index(part, first) / FIELDS, token)) = {
          words[0], words[1], words[2], words[3]};
  }
}

// ---- Reading

// Start the block copying a page and its centres into a stage. Unwritten tokens come too, and are never used.
template <int THREADS>
DEVICE void fetch_page(u8* stage, const KvHead& kv, int page, int) {
  const int lead = threadIdx.x * 16;
  const u8* from = opaque(kv.record(page, RECORD_BYTES) + lead);
#pragma unroll
  for (int i = 0; i < RECORD_BYTES; i += THREADS * 16)
    if (i + THREADS * 16 <= RECORD_BYTES || i + lead < RECORD_BYTES) copy_async(stage + lead + i, from + i);
  if (lead < 2 * SIZE_BYTES && (lead >= SIZE_BYTES || page == 0))
    copy_async(stage + RECORD_BYTES + lead, kv.centre(page) + lead / 2);
}

// The ranges of the two tokens whose codes share a register. They may be the same token.
struct Dequantizer {
  half2 steps, leasts;

  DEVICE Dequantizer(u32 first, u32 second)
      : steps(__byte_perm(first, second, 0x5410)), leasts(__byte_perm(first, second, 0x7632)) {}

  // As for weights (gemm/formats/int4.cuh): in the mantissa of 1024, a field reads as 1024 + code, or + 16 * code.
  DEVICE half2 operator()(u32 word, int field) const {
    constexpr half2 MAGIC = 0x64006400, ONE = 0x3c003c00, MINUS_1024 = 0xe400e400;
    constexpr half2 SIXTEENTH = 0x2c002c00, MINUS_64 = 0xd400d400;
    const u32 byte = word >> field * KV_BITS / 8 * 8, mask = TOP_CODE * 0x00010001;
    const half2 codes = field * KV_BITS % 8 ? fma2<false>(mask_or(byte, mask << 4, MAGIC), SIXTEENTH, MINUS_64)
                                            : fma2<false>(mask_or(byte, mask, MAGIC), ONE, MINUS_1024);
    return fma2<false>(codes, steps, leasts);
  }
};

DEVICE half2 with_centre(half2 key, half2 centre) { return fma2<false>(key, 0x3c003c00, centre); }

// An unwritten token's range may be NaN, and a weight of zero would not cancel that.
DEVICE u32 range_of(const u8* stage, int role, int token, int written) {
  const u32 range = *reinterpret_cast<const u32*>(stage + range_offset(role, token));
  return token < written ? range : 0;
}

DEVICE const u8* centre_of(const u8* stage, int page, int token) {
  return stage + RECORD_BYTES + (page == 0 && token == 0 ? 0 : SIZE_BYTES);
}

// TileReader's fragments for 16 keys, dequantized in registers. Ask for steps in order, in an unrolled loop.
struct PageReader {
  static constexpr bool TAKES_ANY_STEP = false;
  const u8 *codes, *centre;
  Dequantizer key_dequantizers[2], value_dequantizers[2];  // for each eight of the keys
  u32 words[4];                                // the two eights, of one chunk and then of the next

  DEVICE PageReader(const u8* stage, int first_key, int page, int written)
      : codes(stage + code_offset(KEY, lane_id() / 16, first_key + lane_id() % 16)),
        centre(centre_of(stage, page, first_key + lane_id() % 8 + lane_id() / 16 * 8) + lane_id() / 8 % 2 * 16),
        key_dequantizers{for_keys(stage, first_key, written), for_keys(stage, first_key + 8, written)},
        value_dequantizers{for_values(stage, first_key, written), for_values(stage, first_key + 8, written)} {}

  DEVICE void keys(half2 (&k)[4], int, int step) {
    if (step % FIELDS == 0) load_matrices(words, chunks(KEY, step));
    half2 centres[4];
    load_matrices(centres, centre + step * 32);
#pragma unroll
    for (int i = 0; i < 4; ++i) k[i] = with_centre(dequantize(key_dequantizers, i / 2, 2 * step + i % 2), centres[i]);
  }

  DEVICE void values(half2 (&v)[4], int, int step) {
    if (step % FIELDS == 0) load_matrices_transposed(words, chunks(VALUE, step));
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = dequantize(value_dequantizers, i % 2, 2 * step + i / 2);
  }

 private:
  // The lane's row of the two chunks from this step on. If only one is left, it is read twice.
  DEVICE const u8* chunks(int role, int step) const {
    const int chunk = 2 * step / FIELDS;
    return codes + code_offset(role, chunk + 1 < CHUNKS ? chunk : chunk - lane_id() / 16, 0);
  }

  // Channels [8 * run, 8 * run + 8) of one eight of the keys.
  DEVICE half2 dequantize(const Dequantizer (&dequantizers)[2], int eight, int run) const {
    return dequantizers[eight](words[run / FIELDS % 2 * 2 + eight], run % FIELDS);
  }

  static DEVICE Dequantizer for_keys(const u8* stage, int first, int written) {
    const u32 range = range_of(stage, KEY, first + lane_id() / 4, written);
    return {range, range};
  }

  static DEVICE Dequantizer for_values(const u8* stage, int first, int written) {
    const int token = first + lane_id() % 4 * 2;
    return {range_of(stage, VALUE, token, written), range_of(stage, VALUE, token + 1, written)};
  }
};

// Dequantize a whole stage into a tile of keys, and one of values `to_values` bytes further on, to the same bits as
// PageReader gives. UNROLLED is faster, for a caller with registers to spare.
template <int THREADS, bool UNROLLED = false>
DEVICE void expand_page(u8* keys, int to_values, const u8* stage, int page, int written) {
  const int token = threadIdx.x % PAGE_TOKENS;
  const uint4* centres = reinterpret_cast<const uint4*>(centre_of(stage, page, token));
#pragma unroll(UNROLLED ? 2 : 1)
  for (int role = KEY; role <= VALUE; ++role) {
    const u32 range = range_of(stage, role, token, written);
    const Dequantizer dequantize(range, range);
#pragma unroll(UNROLLED ? CHUNKS : 1)
    for (int first = 0; first < CHUNKS; first += THREADS / PAGE_TOKENS) {
      const int chunk = first + threadIdx.x / PAGE_TOKENS;
      if (CHUNKS % (THREADS / PAGE_TOKENS) && chunk >= CHUNKS) break;
      const uint4 words = *reinterpret_cast<const uint4*>(stage + code_offset(role, chunk, token));
#pragma unroll
      for (int field = 0; field < FIELDS; ++field) {
        if (SIZE / 8 % FIELDS && chunk * FIELDS + field >= SIZE / 8) break;
        uint4 x = {dequantize(words.x, field), dequantize(words.y, field),
                   dequantize(words.z, field), dequantize(words.w, field)};
        if (role == KEY) {
          const uint4 c = centres[chunk * FIELDS + field];
          x = {with_centre(x.x, c.x), with_centre(x.y, c.y), with_centre(x.z, c.z), with_centre(x.w, c.w)};
        }
        *reinterpret_cast<uint4*>(keys + role * to_values + tile_offset(token, chunk * FIELDS + field)) = x;
      }
    }
  }
}
