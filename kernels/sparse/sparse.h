/* Gradients as payloads, a chunk at a time: what to keep, how to write it, and how to read it back.
 * docs/formats.md gives the wire format, and codec.h encodes whole tensors with these parts.
 *
 * Every result has the same bits on every instruction set. Buffers belong to the caller; floats
 * need their own alignment and payloads none. A `count` is at most CHUNK_ELEMENTS, and `isa` must
 * be supported. Any thread may call anything here, with 128 KiB of stack. This header is both C and
 * CUDA C++. */
#pragma once

#include <stdint.h>

#include "kernels/kernels.h"

/* x = gradient * scale + residual, rounded once, with `gradient` read as kernels.h says. `residual`
 * may be null. */
struct sparse_source {
    struct gradient gradient;
    float scale;
    const float *residual;
};

/* The same source from element `first` on. */
DTYPE_INLINE struct sparse_source sparse_source_at(const struct sparse_source *source,
                                                   uint64_t first) {
    struct sparse_source at = *source;
    at.gradient = gradient_at(at.gradient, first);
    if (at.residual)
        at.residual += first;
    return at;
}

/* Stores the first `count` elements of x. Returns whether all are finite. */
bool sparse_correct(enum isa isa, const struct sparse_source *source, size_t count, float *x);

/* `squares` is finite exactly when every element is. */
struct sparse_moments {
    double sum, squares;
};

struct sparse_moments sparse_moments(enum isa isa, const float *x, size_t count);

/* Which elements of a chunk are kept, and how many. Bits past the chunk's end are 0. */
struct sparse_mask {
    uint64_t words[CHUNK_ELEMENTS / 64];
    uint32_t kept;
};

/* Keeps what is not |x| <= threshold, so a NaN is kept. */
void sparse_select_above(enum isa isa, const float *x, size_t count, float threshold,
                         struct sparse_mask *mask);

/* `kept` gets x under the mask and `left` gets x outside it, with +0 elsewhere. Either may be null,
 * or `x` itself. */
void sparse_split(enum isa isa, const float *x, const struct sparse_mask *mask, size_t count,
                  float *kept, float *left);

/* Runs of `size` elements if `columns` is 0; otherwise tiles of `size` x `size` in a row-major
 * matrix, numbered row by row. `columns` must divide `elements`, and `size` must be from 1 to
 * SPARSE_MOST_ELEMENTS. Blocks at an edge are smaller. */
struct sparse_blocks {
    uint64_t elements, columns, size;
};

uint64_t sparse_block_count(const struct sparse_blocks *blocks);
/* Sets bit b of `flags`, for b in [begin, end), to whether the L2 norm of x in that block is not
 * <= threshold. `begin` is a multiple of 8, so threads can share `flags`. `source` is at the
 * tensor's first element. Squares are fp32, so elements below about 1e-22 count as zero. */
void sparse_mark_blocks(enum isa isa, const struct sparse_source *source,
                        const struct sparse_blocks *blocks, float threshold, uint64_t begin,
                        uint64_t end, uint8_t *flags);
/* The mask of the chunk that starts at element `first`. */
void sparse_select_blocks(const struct sparse_blocks *blocks, const uint8_t *flags, uint64_t first,
                          size_t count, struct sparse_mask *mask);

/* A payload is a header, and then for each chunk in order its values (if dense) or its record. */
enum { SPARSE_HEADER_SIZE = 24 };
#define SPARSE_MOST_ELEMENTS (UINT64_C(1) << 40)

/* These numbers are on the wire. The first three are those of enum dtype. */
enum sparse_values { SPARSE_F32, SPARSE_BF16, SPARSE_F16, SPARSE_INT8, SPARSE_2BIT, SPARSE_VALUES };

struct sparse_format {
    enum sparse_values values;
    bool packed; /* each index takes its smallest form; otherwise it is a plain list */
};

struct sparse_header {
    struct sparse_format format;
    bool dense;
    uint64_t elements;
    uint64_t size; /* of the whole payload */
};

void sparse_write_header(const struct sparse_header *header, uint8_t *out);

/* What sparse_write_chunk() will write. */
size_t sparse_chunk_size(struct sparse_format format, const struct sparse_mask *mask, size_t count);
/* Writes a chunk's record and nothing past it, and returns its size. `left`, which may be null or
 * `x` itself, gets x minus what a decoder will see. A kept element that is not finite decodes as
 * not finite, and leaves NaN. */
size_t sparse_write_chunk(enum isa isa, struct sparse_format format, const float *x,
                          const struct sparse_mask *mask, size_t count, uint8_t *out, float *left);

/* The same for a dense payload, whose size is dense_size() of format.h. */
size_t sparse_write_dense(enum isa isa, enum sparse_values values, const float *x, size_t count,
                          uint8_t *out, float *left);

/* The rest reads untrusted bytes, which may even change meanwhile, and never goes out of bounds.
 * Each returns null, or a sentence that says what is wrong. */

/* Looks at the header alone, and that the payload has the `size` that it states. */
const char *sparse_read_header(const uint8_t *payload, size_t size, struct sparse_header *out);
const char *sparse_check(const uint8_t *payload, size_t size, struct sparse_header *out);

/* Checks a payload, which must have `elements` elements, and only then stores them as `dtype`, or
 * adds those that it holds to fp32. Values of that very dtype are stored bit for bit. */
const char *sparse_decode(enum isa isa, const uint8_t *payload, size_t size, uint64_t elements,
                          enum dtype dtype, bool add, void *out);

/* For threads that share a payload: a place in it. */
struct sparse_cursor {
    uint64_t chunk, offset;
    uint64_t kept; /* values before it */
};

#define SPARSE_START ((struct sparse_cursor){0, SPARSE_HEADER_SIZE, 0})

/* Each moves `cursor` on to chunk `end`: the first by the records' sizes alone, the second checking
 * them, and the third decoding into `out`, which is at the tensor's first element. `header` is from
 * sparse_read_header(). */
const char *sparse_skip_chunks(const struct sparse_header *header, const uint8_t *payload,
                               struct sparse_cursor *cursor, uint64_t end);
const char *sparse_check_chunks(const struct sparse_header *header, const uint8_t *payload,
                                struct sparse_cursor *cursor, uint64_t end);
const char *sparse_decode_chunks(enum isa isa, const struct sparse_header *header,
                                 const uint8_t *payload, struct sparse_cursor *cursor, uint64_t end,
                                 enum dtype dtype, bool add, void *out);
