/* Where blocks lie, and the order in which their squares are added. Private to kernels/; both C and
 * CUDA C++.
 *
 * Each column of a block is summed downwards in fp32. Column j is then added to lane j % NORM_LANES
 * in double, and the lanes are folded in halves. */
#pragma once

#include "kernels/sparse/sparse.h"

enum { NORM_LANES = 8 };

/* Runs are the tiles of a matrix of one row. */
struct tiling {
    uint64_t rows, columns, size;
    uint64_t across; /* tiles side by side */
};

DTYPE_INLINE struct tiling tiling_of(const struct sparse_blocks *blocks) {
    const uint64_t columns = blocks->columns ? blocks->columns : blocks->elements;
    const struct tiling tiling = {columns ? blocks->elements / columns : 0, columns, blocks->size,
                                  (columns + blocks->size - 1) / blocks->size};
    return tiling;
}

DTYPE_INLINE uint64_t tile_count(struct tiling tiling) {
    return (tiling.rows + tiling.size - 1) / tiling.size * tiling.across;
}

/* The end of a tile that starts at `start`, of `limit` rows or columns. */
DTYPE_INLINE uint64_t tile_end(struct tiling tiling, uint64_t start, uint64_t limit) {
    return limit - start < tiling.size ? limit : start + tiling.size;
}

DTYPE_INLINE bool norm_passes(double squares, float threshold) {
    return !(threshold >= 0 && squares <= (double)threshold * threshold);
}
