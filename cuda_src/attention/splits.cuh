// Split-KV, as in Flash-Decoding (Dao et al., 2023): several work items share a context, each with a run of its pages,
// and their partial results merge in the same launch. gpu/splits.py chooses the runs.
//
//   partials  f32  [split items][blocks of an item][queries of a block * PARTIAL]
//   counters  u32  [split items][blocks of an item]   zero between launches
//
// Both are indexed by `first_partial`. The grid is (KV heads, items, blocks for each of those).
#pragma once
#include "common/batch.cuh"
#include "common/threads.cuh"

constexpr int PARTIAL = HEAD + 8;  // floats for a query: its undivided output, then its base and sum

// The index of split 0, among the blocks that have the same queries as this one. The other splits follow it.
template <class Item>
DEVICE int first_partial(const Item& item) {
  return item.splits_before * gridDim.x * gridDim.z + (blockIdx.x * gridDim.z + blockIdx.z) * item.splits;
}

// Merge up a tree whose nodes have `fan_in` children. The last block to reach a node merges its children in index
// order and goes on, so nodes merge in parallel, no block waits, and every run has the same bits. True in the block
// that is left with the whole result. Every thread must call it.
//
//   publish(index)                writes the block's result as that partial
//   gather(first, stride, count)  replaces the block's result by the merge of partials first, first + stride, ...
template <class Item, class Publish, class Gather>
DEVICE bool merge_splits(const Item& item, int fan_in, u32* counters, Publish publish, Gather gather) {
  const int origin = first_partial(item);
  int own = item.split;
#pragma unroll 1
  for (int stride = 1; stride < item.splits; stride *= fan_in) {
    // A node takes over its first child's partial. Its counter is its second child's, which no other node has.
    const int first = own - own % (stride * fan_in), count = min(ceil_div(item.splits - first, stride), fan_in);
    if (count > 1) {
      publish(origin + own);
      if (!last_to_arrive(counters + origin + first + stride, count)) return false;
      gather(origin + first, stride, count);
    }
    own = first;
  }
  return true;
}
