// Copy rows of hidden states to their positions' pages, or back. A draft layer reads them there, steps later if it idled.
//
//   row_indices  i32   [samples]                    the rows to take, or null for all
//   values       f32   [rows][hidden]
//   pool         bf16  [pages][PAGE_TOKENS][hidden]
//
// Work:  a block for each row, and a thread for each chunk of eight. Reference: gpu/cpu/speculation.py.
// Needs: hidden % 8 == 0.
#include "common/batch.cuh"
#include "common/threads.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) hidden_states(const Counts* counts, const Row* rows, const int* row_indices, const int* pages,
                              int slot_pages, int hidden, int storing, float* values, half* pool) {
  if (blockIdx.x >= (row_indices ? counts->samples : counts->rows)) return;
  const int index = row_indices ? row_indices[blockIdx.x] : blockIdx.x;
  const Row row = rows[index];
  const size_t page = pages[row.slot * slot_pages + row.position / PAGE_TOKENS];
  Floats8* wide = reinterpret_cast<Floats8*>(values + size_t(index) * hidden);
  uint4* narrow = reinterpret_cast<uint4*>(pool + (page * PAGE_TOKENS + row.position % PAGE_TOKENS) * hidden);
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < hidden / 8; chunk += THREADS) {
    if (storing) {
      narrow[chunk] = pack(Floats8(wide[chunk]));
    } else {
      const uint4 pairs = narrow[chunk];
      const float2 a = unpack(pairs.x), b = unpack(pairs.y), c = unpack(pairs.z), d = unpack(pairs.w);
      wide[chunk] = {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
    }
  }
}
