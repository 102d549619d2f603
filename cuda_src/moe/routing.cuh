// Where a layer's router sends each token. Mirrored in gpu/routing.py, which has an example.
#pragma once

constexpr int NOWHERE = -1;

// A token's assignment to one expert, with its routing weight. `sorted_row` is its row in the experts' buffers, and
// NOWHERE for a padding row.
struct Assignment { int expert, sorted_row; float weight; };

// A run of one expert's sorted rows. Each has the `total` of the tiles in use, and the first has it even if that is 0.
struct alignas(16) ExpertTile { int expert, first, tokens, total; };
