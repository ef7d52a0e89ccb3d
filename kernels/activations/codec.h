/* Activations in 8, 4 or 2 bits each, rounded at random so that their mean is the original.
 *
 * A group of CODEC_GROUP elements shares evenly spaced levels, from its least to its greatest
 * element other than zero. A group that has zeros gives up one level for them. So zeros stay zeros,
 * positive groups stay positive, and a mask of zeros and one other value loses nothing.
 *
 * The encoded form is every group's codes, and then every group's bounds. A short last group is
 * padded with its last element. Every target gives the same bytes. This header is both C and CUDA
 * C++; any thread may call it. */
#pragma once

#include <stdint.h>

#include "kernels/kernels.h"

/* A group is a matrix. The codes of one column share bytes, so no vector needs a shuffle. */
enum { CODEC_ROWS = 4, CODEC_COLUMNS = 64, CODEC_GROUP = CODEC_ROWS * CODEC_COLUMNS };

/* Ascending, unless code 0 stands for zero. */
struct codec_bounds {
    float first, second;
};

/* Also the argument of the CUDA kernels, for which both arrays are 16-byte aligned. */
struct coding {
    void *values;
    void *encoded; /* codec_size() bytes, aligned for a float */
    uint64_t count;
    enum dtype dtype;
    unsigned bits;
    /* The rest is for encoding. The noise depends on `key`, and on each group's place and bounds.
     */
    uint64_t key;
    /* A group is refused if it is not finite, or if its bounds are further apart than this. Then
     * `*refused` is set to 1, and `encoded` is of no use. */
    float widest;
    uint32_t *refused;
};

DTYPE_INLINE uint64_t codec_groups(uint64_t count) {
    return (count + CODEC_GROUP - 1) / CODEC_GROUP;
}

DTYPE_INLINE uint64_t codec_group_bytes(unsigned bits) { return (uint64_t)CODEC_GROUP / 8 * bits; }

DTYPE_INLINE uint64_t codec_size(uint64_t count, unsigned bits) {
    return codec_groups(count) * (codec_group_bytes(bits) + sizeof(struct codec_bounds));
}

/* Both work on the groups [begin, end). `isa` must be supported. */
void codec_encode(enum isa isa, const struct coding *coding, uint64_t begin, uint64_t end);
void codec_decode(enum isa isa, const struct coding *coding, uint64_t begin, uint64_t end);
