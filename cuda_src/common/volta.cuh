// A V100's emulation of mma and ldmatrix, on the same fragments, so that no kernel has a second layout.
// ptx.cuh includes it. Shuffles bound them, at about a quarter of the card's tensor-core rate by our estimate.
#pragma once

template <class T>
DEVICE T from_lane(T value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

// Afterwards x[s] is what x[s ^ key] was. Selects do it, as registers cannot be indexed.
template <class T>
DEVICE void permute_by_xor(T (&x)[4], int key) {
  const T y[4] = {key & 1 ? x[1] : x[0], key & 1 ? x[0] : x[1], key & 1 ? x[3] : x[2], key & 1 ? x[2] : x[3]};
#pragma unroll
  for (int s = 0; s < 4; ++s) x[s] = key & 2 ? y[s ^ 2] : y[s];
}

// Quadpair q multiplies the quarter of A that register a[q] holds: rows 8(q % 2) on, and k from 8(q / 2) on.
// In round s of each exchange, a lane asks the one whose index differs from its own by s, so no two ask the same.
DEVICE void volta_mma(float (&c)[4], const half2 (&a)[4], half2 b0, half2 b1) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, quadpair = g % 4, member = t + (g & 4);
  half2 rows[4] = {a[0], a[1], a[2], a[3]}, columns[4];
  permute_by_xor(rows, t);
#pragma unroll
  for (int s = 0; s < 4; ++s) {
    rows[s] = from_lane(rows[s], 4 * member + (quadpair ^ s));
    columns[s] = from_lane((t ^ s) & 2 ? b1 : b0, 4 * member + (quadpair ^ s));
  }
  float d[8] = {};
  mma_in_quadpairs(d, rows[0], rows[1], columns[0], columns[1]);
  mma_in_quadpairs(d, rows[2], rows[3], columns[2], columns[3]);

  // Row g, column 2t + e is d[2 * pair + e] of the member at `holder` in each quadpair.
  const int pair = g / 2 % 2 + (t & 2), holder = g % 2 + t % 2 * 2 + (g & 4) * 4;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    float sums[4] = {d[e], d[2 + e], d[4 + e], d[6 + e]};
    permute_by_xor(sums, quadpair);
#pragma unroll
    for (int s = 0; s < 4; ++s) sums[s] = from_lane(sums[s], holder + 4 * (pair ^ s));
    const float same = sums[0] + sums[2], other = sums[1] + sums[3];  // from quadpairs of the parity of `pair`, or not
    c[e] += pair & 1 ? other : same;
    c[2 + e] += pair & 1 ? same : other;
  }
}

// A V100 has no tensor cores for bytes.
DEVICE void volta_mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const int first = threadIdx.x % 32 / 4 * 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int side = i / 4, part = i % 4;
    const u32 upper = from_lane(a[2 * side], first + part), lower = from_lane(a[2 * side + 1], first + part);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const u32 column = from_lane(side ? b1 : b0, 4 * (2 * t + e) + part);
      c[e] = dot_bytes(upper, column, c[e]), c[2 + e] = dot_bytes(lower, column, c[2 + e]);
    }
  }
}

template <bool TRANSPOSED>
DEVICE void volta_load_matrices(half2 (&m)[4], u32 row) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (TRANSPOSED)
      m[i] = load_shared_half(from_lane(row, 8 * i + 2 * t) + 2 * g) |
             load_shared_half(from_lane(row, 8 * i + 2 * t + 1) + 2 * g) << 16;
    else
      m[i] = load_shared_word(from_lane(row, 8 * i + g) + 4 * t);
  }
}
