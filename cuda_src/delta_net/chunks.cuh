// The chunked form of the rule, for long spans: three kernels, and the rows that pass between them.
//
// Let a chunk start from S, with a row of Q, K and V for each token. Let g[i] be the product of alpha up to token i,
// and M[i][j] = g[i] / g[j] for j <= i and 0 above. The rule's updates, beta (v - alpha S k), are then the rows of D:
//
//   T = M * ((I + diag(beta) below_diagonal(K K^T))^-1 diag(beta))    delta_prepare, for all chunks at once
//   P = M * (Q K^T)
//   D = T (V - diag(g) K S^T)                                         delta_scan, chunk after chunk
//   reads = diag(g) Q S^T + P D
//   S = g[last] S + D^T diag(g[last] / g) K
//
// delta_finish norms the reads. A ratio of g is taken from logarithms, and is at most 1, so no decay is too strong.
//
// The products are in fp16 whatever the activations are, and sum in fp32. No entry of Q, K, T or P passes 1. Values,
// states and reads have no bound, so each is held as a multiple of a float32 `unit`, which follows the largest
// in its chunk. Values a million times smaller than that one keep about the precision of fp16.
#pragma once
#include "delta_net/delta_net.cuh"

constexpr int WARP_VALUES = 16;  // the rows of S that one warp of delta_scan has
constexpr float LEAST_UNIT = 1e-12f;
constexpr float LIFT = 16384;  // T and P are held times this, or a strong decay of a large value would underflow

// key_rows is [key heads][room], and value_rows is [value heads][room], both by the step's row.
struct alignas(16) KeyRow { fp16 query[HEAD], key[HEAD]; };

struct alignas(16) Factors { float from_start, to_end, unit; };  // g, g[last] / g, and the unit of `values`

struct alignas(64) ValueRow {
  fp16 values[HEAD];  // delta_scan replaces them with the reads
  fp16 t[CHUNK_TOKENS], p[CHUNK_TOKENS];
  Factors factors;
  float read_units[HEAD / WARP_VALUES];
};

// A row in shared memory is an odd number of 16-byte pieces, which keeps ldmatrix free of bank conflicts.
struct PaddedKeyRow : KeyRow { u8 padding[16]; };

// C += A B^T for a warp, where A has 16 rows and `b` is row 0 of B in shared memory. With TRANSPOSE, C += A B.
template <bool TRANSPOSE, int ROW_BYTES, int TILES, int STEPS>
DEVICE void multiply(float (&c)[TILES][4], const half2 (&a)[STEPS][4], const fp16* b) {
  const int along_k = lane_id() / 8 % 2 * 8, along_n = lane_id() / 16 * 8;
  const int row = (TRANSPOSE ? along_k : along_n) + lane_id() % 8, column = TRANSPOSE ? along_n : along_k;
  const fp16* corner = b + row * (ROW_BYTES / 2) + column;
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int pair = 0; pair < TILES / 2; ++pair) {
      half2 m[4];
      if (TRANSPOSE) load_matrices_transposed(m, corner + 16 * (step * ROW_BYTES / 2 + pair));
      else load_matrices(m, corner + 16 * (pair * ROW_BYTES / 2 + step));
      mma<false>(c[2 * pair], a[step], m[0], m[1]);
      mma<false>(c[2 * pair + 1], a[step], m[2], m[3]);
    }
}
