// A kernel for each wrapper of ptx.cuh, which applies it to given bits and stores the bits that come out.
//
//   in   u32  [blocks][32 lanes][12]
//   out  u32  [blocks][32 lanes][4]
//
// Work: a block is one warp, and one trial.
#include "common/ptx.cuh"

using In = const u32 (&)[12];
using Out = u32 (&)[4];

#define PROBE(name)                                                     \
  DEVICE void try_##name(In in, Out out);                               \
  KERNEL(32) probe_##name(const u32 (*in)[12], u32 (*out)[4]) {         \
    const int thread = 32 * blockIdx.x + threadIdx.x;                   \
    try_##name(in[thread], out[thread]);                                \
  }                                                                     \
  DEVICE void try_##name(In in, Out out)

DEVICE float real(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits(float value) { return __float_as_uint(value); }
DEVICE void store(Out out, uint4 v) { out[0] = v.x, out[1] = v.y, out[2] = v.z, out[3] = v.w; }
DEVICE void store(Out out, float2 a, float2 b) { store(out, {bits(a.x), bits(a.y), bits(b.x), bits(b.y)}); }

PROBE(pack) {
  for (int i = 0; i < 4; ++i) out[i] = pack(real(in[2 * i]), real(in[2 * i + 1]));
}

PROBE(unpack) { store(out, unpack(in[0]), unpack(in[1])); }

PROBE(unpack_fp16) { store(out, unpack_fp16(in[0]), unpack_fp16(in[1])); }

PROBE(fma2) {
  for (int i = 0; i < 4; ++i) out[i] = fma2(in[i], in[4 + i], in[8 + i]);
}

PROBE(mask_or) {
  for (int i = 0; i < 4; ++i) out[i] = mask_or(in[i], in[4 + i], in[8 + i]);
}

PROBE(select_bits) {
  for (int i = 0; i < 4; ++i) out[i] = select_bits(in[i], in[4 + i], in[8 + i]);
}

PROBE(twice) {
  for (int i = 0; i < 4; ++i) out[i] = twice(in[i], i % 2);
}

PROBE(fast_exp2) {
  for (int i = 0; i < 4; ++i) out[i] = bits(fast_exp2(real(in[i])));
}

// A is in words 0 to 3, B in 4 and 5, and C in 8 to 11.
PROBE(mma) {
  const half2 a[4] = {in[0], in[1], in[2], in[3]};
  float c[4] = {real(in[8]), real(in[9]), real(in[10]), real(in[11])};
  mma(c, a, in[4], in[5]);
  for (int i = 0; i < 4; ++i) out[i] = bits(c[i]);
}

PROBE(mma_int8) {
  const u32 a[4] = {in[0], in[1], in[2], in[3]};
  int c[4] = {int(in[8]), int(in[9]), int(in[10]), int(in[11])};
  mma(c, a, in[4], in[5]);
  for (int i = 0; i < 4; ++i) out[i] = c[i];
}

// The base address of shared memory depends on the GPU, so this gives offsets.
PROBE(shared_address) {
  __shared__ u8 bytes[1024];
  for (int i = 0; i < 4; ++i) out[i] = shared_address(bytes + in[i] % 1024) - shared_address(bytes);
}

// Each lane stores its first four words as a row, and then points at the row that its fifth names.
DEVICE const uint4* chosen_row(In in) {
  __shared__ uint4 rows[32];
  rows[threadIdx.x] = {in[0], in[1], in[2], in[3]};
  __syncthreads();
  return &rows[in[4] % 32];
}

PROBE(load_matrices) { load_matrices(out, chosen_row(in)); }

PROBE(load_matrices_transposed) { load_matrices_transposed(out, chosen_row(in)); }

PROBE(opaque) { store(out, opaque(reinterpret_cast<const uint4*>(in))[2]); }

// Three groups, the second of them empty. Each copy is read by the next lane, after the least wait that covers it.
PROBE(copy_async) {
  __shared__ uint4 rows[2][32];
  const int lane = threadIdx.x, next = (lane + 1) % 32;
  copy_async(&rows[0][lane], &in[0]);
  commit_copies();
  commit_copies();
  copy_async(&rows[1][lane], &in[4]);
  commit_copies();
  wait_copies<2>();
  __syncthreads();
  const uint4 a = rows[0][next];
  wait_copies<0>();
  __syncthreads();
  const uint4 b = rows[1][next];
  store(out, {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w});
}

// Over a row of ones, so that the zeros must really be written.
PROBE(copy_async_or_zero) {
  __shared__ uint4 rows[32];
  rows[threadIdx.x] = {~0u, ~0u, ~0u, ~0u};
  __syncthreads();
  copy_async_or_zero(&rows[threadIdx.x], &in[0], in[4] & 1);
  commit_copies();
  wait_copies<0>();
  __syncthreads();
  store(out, rows[threadIdx.x]);
}

// The hints and the wait beside it must change nothing.
PROBE(load_coherent) {
  prefetch(&in[4]);
  wait_for_inputs();
  let_next_start();
  const float4 v = load_coherent(reinterpret_cast<const float4*>(&in[4]));
  store(out, {v.x, v.y}, {v.z, v.w});
  out[3] = load_coherent(reinterpret_cast<const int*>(&in[7]));
}
