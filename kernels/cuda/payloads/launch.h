/* What the host and the kernels of payloads agree on. Pointers are device addresses, aligned to
 * their elements. The kernels give the CPU's bytes. This header is both C and CUDA C++. */
#pragma once

#include "kernels/sparse/codec.h"

/* Zero it before the first kernel. */
struct cuda_payload_result {
    unsigned long long size, kept;
    uint32_t dense, non_finite;
    uint32_t walk_fault, index_fault; /* enum payload_fault */
};

/* The argument of four kernels, which run in this order without the host:
 *   gradd_payload_mark     fills `encoding.flags`, for a codec that has blocks
 *   gradd_payload_measure  selects in each chunk, and looks for what is not finite
 *   gradd_payload_place    turns sizes into offsets, chooses dense or sparse, and writes the header
 *   gradd_payload_write    writes each chunk and its residual, unless the tensor was refused */
struct cuda_encoding {
    struct sparse_encoding encoding;
    enum gpu_selection selection;
    bool exact;
    struct sparse_header dense;
    uint8_t *out;
    uint64_t *offsets; /* one per chunk */
    uint16_t *masks;   /* a bit per element of each chunk, unless all are kept */
    struct cuda_payload_result *result;
};

/* A block of gradd_payload_mark takes this many of the codec's. */
enum { CUDA_MARK_BLOCKS = 32 };

/* The argument of three kernels, of which a dense payload needs only the last:
 *   gradd_payload_walk   finds each record
 *   gradd_payload_check  checks each index
 *   gradd_payload_read   decodes, unless either has found a fault */
struct cuda_decoding {
    struct sparse_header header; /* from sparse_read_header() */
    const uint8_t *payload;
    void *out;
    enum dtype dtype;
    bool add;
    uint64_t *offsets; /* one per chunk */
    struct cuda_payload_result *result;
};
