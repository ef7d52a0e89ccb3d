/* A block's share of a range of bytes, which it moves in units of 16. */
#pragma once

#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/launch.h"

enum {
    UNIT_BYTES = sizeof(uint4),
    BATCH_UNITS = 4, /* that a thread loads before it uses any */
    BATCH_BYTES = BATCH_UNITS * CUDA_BLOCK_THREADS * UNIT_BYTES,
};
static_assert(CUDA_RANGE_BLOCK_BYTES % BATCH_BYTES == 0, "a batch stays in its block");

/* Bytes [start, start + size) of a range. */
struct span {
    uint64_t start;
    unsigned size;
};

VEC_INLINE span span_of(const cuda_range &range, uint64_t block) {
    const uint64_t start = (block - range.first_block) * CUDA_RANGE_BLOCK_BYTES;
    const uint64_t left = range.size - start;
    return {start,
            left < CUDA_RANGE_BLOCK_BYTES ? (unsigned)left : (unsigned)CUDA_RANGE_BLOCK_BYTES};
}

/* Where in the span this thread's `k`th unit of the batch at `batch` begins. */
VEC_INLINE unsigned unit_offset(unsigned batch, unsigned k) {
    return batch + (k * CUDA_BLOCK_THREADS + threadIdx.x) * UNIT_BYTES;
}

/* Bytes past the span read as zero. A unit that is cut short or misaligned goes word by word. */
VEC_INLINE uint4 load_unit(const void *range, span part, unsigned offset) {
    const char *const bytes = (const char *)range + part.start;
    if (offset + UNIT_BYTES <= part.size && (uintptr_t)range % UNIT_BYTES == 0)
        return __ldcs((const uint4 *)(bytes + offset));
    unpacked<uint16_t> words = {};
    UNROLLED(i, GROUP) {
        if (offset + 2 * i < part.size)
            words.at[i] = ((const uint16_t *)(bytes + offset))[i];
    }
    return pack(words).low;
}

/* `range` is aligned. */
VEC_INLINE void store_unit(void *range, span part, unsigned offset, uint4 unit) {
    char *const bytes = (char *)range + part.start;
    if (offset + UNIT_BYTES <= part.size)
        return __stcs((uint4 *)(bytes + offset), unit);
    const auto words = unpack<uint16_t>({unit, {}});
    UNROLLED(i, GROUP) {
        if (offset + 2 * i < part.size)
            ((uint16_t *)(bytes + offset))[i] = words.at[i];
    }
}
