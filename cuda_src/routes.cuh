// Where a layer's router sends each token. Mirrored in gpu/routing.py, which has an example.
#pragma once

constexpr int NOWHERE = -1;

// A token's visit to one expert. `place` is its row in the experts' buffers, and NOWHERE for a padding row.
struct Visit { int expert, place; float share; };

// A run of places of one expert. Each has the `total` of the bundles in use, and the first has it even if that is 0.
struct alignas(16) Bundle { int expert, first, tokens, total; };
