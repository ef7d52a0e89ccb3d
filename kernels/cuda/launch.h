/* What the host and the CUDA kernels agree on: each kernel's name, its one argument and its grid.
 * Every pointer here is a device address. This header is both C and CUDA C++. */
#pragma once

#include "kernels/activations/codec.h"
#include "kernels/cuda/payloads/launch.h"
#include "kernels/kernels.h"
#include "kernels/sparse/sparse.h"

enum { CUDA_BLOCK_THREADS = 256 };

/* A run of one tensor's elements that starts on a chunk. Its buffers are 16-byte aligned. */
struct cuda_piece {
    struct update update; /* its `factor` is not read */
    float *sum;           /* where accumulation stores the gradient; null to leave the piece out */
    uint64_t first_chunk; /* the chunks of all pieces before it */
    uint64_t count;       /* elements, at least 1 */
};

/* The argument of gradd_update_RULE, gradd_accumulate and gradd_sum_squares, which give the bits of
 * kernel_update(), kernel_accumulate() and kernel_sum_squares(). If the state is not STATE_FP32,
 * the first is gradd_update_small_RULE. */
struct cuda_pass {
    const struct cuda_piece *pieces;
    uint64_t piece_count, chunk_count;
    double *chunk_sums; /* gradd_sum_squares stores one per chunk */
    float factor;       /* of the update */
};

/* A chunk's lanes keep only a few threads busy, so a block of gradd_sum_squares takes many. */
enum { CUDA_NORM_BLOCK_CHUNKS = 32 };

static inline uint64_t cuda_update_blocks(uint64_t chunks) { return chunks; }
static inline uint64_t cuda_accumulate_blocks(uint64_t chunks) { return chunks; }
static inline uint64_t cuda_sum_squares_blocks(uint64_t chunks) {
    return (chunks + CUDA_NORM_BLOCK_CHUNKS - 1) / CUDA_NORM_BLOCK_CHUNKS;
}

/* A run of a tensor's elements under the sparse manager's threshold, as in struct cuda_piece. */
struct cuda_sifted {
    struct sparse_source source; /* it has a residual */
    float threshold;
    uint64_t first_chunk, count;
};

/* Of one chunk: what sparse_moments() and sparse_select_above() give, and kernel_sum_squares() of
 * each side of sparse_split(). */
struct cuda_measures {
    struct sparse_moments moments;
    double kept_squares, left_squares;
    uint32_t mask[CHUNK_ELEMENTS / 32];
};

/* The argument of two kernels with a block for each chunk. gradd_sift_measure stores `measures`.
 * gradd_sift_split stores what passes in `kept`, and the rest in the residuals. */
struct cuda_sifting {
    const struct cuda_sifted *pieces;
    uint64_t piece_count, chunk_count;
    struct cuda_measures *measures;
    float *kept; /* CHUNK_ELEMENTS for each chunk */
};

/* A fingerprint is a 64-bit hash of a run of bytes and their positions in it, which shows whether
 * the run has changed. The run is whole 16-bit words, and its address does not matter. */
struct cuda_range {
    const void *data;
    uint64_t size;        /* in bytes, at least 2 */
    uint64_t first_block; /* cuda_range_blocks() of all ranges before it */
    uint64_t *print;      /* zero it first */
};

/* The argument of gradd_fingerprint. */
struct cuda_ranges {
    const struct cuda_range *ranges;
    uint64_t count;
};

/* The argument of gradd_stage, which copies `from.data` to `to` and fingerprints what it stores.
 * With `add`, it stores the sum of both instead, rounded as PyTorch's `+=` rounds it: to the
 * nearest value of `dtype`, with ties to even. */
struct cuda_staging {
    struct cuda_range from; /* aligned to its elements; `first_block` is 0 */
    void *to;               /* 16-byte aligned */
    enum dtype dtype;
    bool add;
};

/* gradd_encode and gradd_decode take a struct coding, and give the bytes of codec_encode() and
 * codec_decode(). Its `refused` may be in pinned host memory. */
enum { CUDA_CODEC_BLOCK_GROUPS = 32 };

static inline uint64_t cuda_codec_blocks(uint64_t count) {
    return (codec_groups(count) + CUDA_CODEC_BLOCK_GROUPS - 1) / CUDA_CODEC_BLOCK_GROUPS;
}

/* The argument of three kernels, for one of Muon's matrices. The elements of a column are
 * neighbours. gradd_matrix_norm, in one block, turns `chunk_sums` into the `divisor`: the norm, or
 * `eps` if that is more. gradd_matrix_pad divides `plain` by it into `padded`, with zeros around.
 * gradd_matrix_unpad copies that back. */
struct cuda_matrix {
    float *plain;
    void *padded;
    enum dtype dtype; /* of `padded`: DTYPE_BF16 or DTYPE_F32 */
    uint64_t rows, columns, padded_rows, padded_columns;
    const double *chunk_sums;
    float *divisor;
    double eps;
};

static inline uint64_t cuda_matrix_blocks(uint64_t rows, uint64_t columns) {
    return (rows + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS * columns;
}

enum { CUDA_RANGE_BLOCK_BYTES = 1 << 15 };

static inline uint64_t cuda_range_blocks(uint64_t size) {
    return (size + CUDA_RANGE_BLOCK_BYTES - 1) / CUDA_RANGE_BLOCK_BYTES;
}
