// What Python calls. A program is a run of operations, each an entry point, a count of words, and then those
// words: the fields of its struct in order, all of 8 bytes. See ../library.py.
//
// To read in order: simd.h, strips.h, inputs.h, tiles.h, formats/ and matmul.h; then softmax.h and attention.h.

#include "attention.h"
#include "delta_net.h"
#include "formats/dense.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/scaled.h"
#include "formats/w8a8.h"
#include "latent.h"
#include "lora.h"
#include "matmul.h"
#include "matmul_heads.h"

using Entry = void (*)(Threads&, const uint64_t*);

#define OPERATION(Name)                                                                                  \
  EXPORT void nybble_##Name(Threads& threads, const uint64_t* words) { load<Name>(words).run(threads); } \
  EXPORT const int64_t nybble_##Name##_words = sizeof(Name) / 8;

OPERATION(Repack)
OPERATION(Lookup)
OPERATION(Matmul)
OPERATION(AddLora)
OPERATION(AddNorm)
OPERATION(SandwichNorm)
OPERATION(Reorder)
OPERATION(Route)
OPERATION(Combine)
OPERATION(Attend)
OPERATION(AttendLatent)
OPERATION(MatmulHeads)
OPERATION(DeltaNet)

EXPORT const int64_t nybble_lanes = LANES;

EXPORT Threads* nybble_start(int threads) { return new Threads(threads); }
EXPORT int nybble_threads(Threads* threads) { return threads->count(); }
EXPORT void nybble_stop(Threads* threads) { delete threads; }

EXPORT void nybble_run(Threads* threads, const uint64_t* program, int64_t words) {
  for (const uint64_t* at = program; at < program + words; at += 2 + at[1]) ((Entry)at[0])(*threads, at + 2);
}
