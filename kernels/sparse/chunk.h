/* The stages of sparse.h as an encoder uses them, fetching ahead. Private to kernels/sparse/. */
#pragma once

#include "kernels/sparse/ahead.h"

/* For each 64 elements, a vector of their greatest magnitudes, lane by lane. Reading finds them
 * anyway, and they spare later stages most of a pass. They steer the work but never its result. */
struct peaks {
    _Alignas(64) float at[CHUNK_ELEMENTS / 4];
};

struct sparse_chunk {
    enum isa isa;
    uint64_t first; /* its first element's place in the tensor */
    size_t count;
    const float *x;
    struct ahead *ahead;
    const struct peaks *peaks; /* of x, or null */
    bool may_stream; /* what is left of it, past the caches: the caller ends with flushed() */
};

/* sparse_correct() into `x`, which becomes the chunk's. With a `flush`, what x holds, a whole
 * chunk, is first stored there. Returns the greatest magnitude. */
float chunk_read(struct sparse_chunk *chunk, const struct sparse_source *source, float *x,
                 struct peaks *peaks, float *flush);

void chunk_select_above(struct sparse_chunk chunk, float threshold, struct sparse_mask *mask);
void chunk_select_nonzero(struct sparse_chunk chunk, struct sparse_mask *mask);
/* Keeps exactly `k` (1 to `count`) of the greatest magnitude; of equals, the first. A NaN is
 * greater than any number. */
void chunk_select_top(struct sparse_chunk chunk, size_t k, struct sparse_mask *mask);

struct written {
    size_t size;
    bool finite; /* every kept element */
};

struct written chunk_write(struct sparse_chunk chunk, struct sparse_format format,
                           const struct sparse_mask *mask, uint8_t *out, float *left);
struct written chunk_write_dense(struct sparse_chunk chunk, enum sparse_values values, uint8_t *out,
                                 float *left);

/* A chunk on its own, with nothing to fetch. It lasts as long as the block that names it. */
#define LONE_CHUNK(isa, x, count)                                                                  \
    ((struct sparse_chunk){(isa), 0, (count), (x), .ahead = &(struct ahead){0}})
