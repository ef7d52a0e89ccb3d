/* The kernels that decide what a payload keeps, and where each record goes. */
#pragma once

#include "kernels/cuda/payloads/block.cuh"
#include "kernels/sparse/tiles.h"

static_assert(NORM_LANES * CUDA_MARK_BLOCKS == CUDA_BLOCK_THREADS, "a thread per lane");

VEC_INLINE void mark_blocks(const cuda_encoding &work) {
    __shared__ bool passing[CUDA_MARK_BLOCKS];
    const sparse_source &source = work.encoding.source;
    const tiling tiles = tiling_of(&work.encoding.blocks);
    const uint64_t first = (uint64_t)blockIdx.x * CUDA_MARK_BLOCKS;
    const uint64_t tile = first + threadIdx.x / NORM_LANES;
    const uint64_t top = tile / tiles.across * tiles.size, left = tile % tiles.across * tiles.size;
    const bool real = tile < tile_count(tiles);
    const uint64_t right = real ? tile_end(tiles, left, tiles.columns) : 0;
    double sum = 0;
    for (uint64_t column = left + threadIdx.x % NORM_LANES; column < right; column += NORM_LANES) {
        float squares = 0;
        for (uint64_t row = top; row < tile_end(tiles, top, tiles.rows); row++) {
            const float x =
                load_corrected(source.gradient.dtype, &source, row * tiles.columns + column);
            squares = v_fma(x, x, squares);
        }
        sum += squares;
    }
    for (int half = NORM_LANES / 2; half > 0; half /= 2)
        sum += __shfl_xor_sync(~0U, sum, half);
    if (threadIdx.x % NORM_LANES == 0)
        passing[threadIdx.x / NORM_LANES] = real && norm_passes(sum, work.encoding.threshold);
    __syncthreads();
    if (threadIdx.x % 8 == 0 && threadIdx.x < CUDA_MARK_BLOCKS &&
        first + threadIdx.x < tile_count(tiles)) {
        unsigned byte = 0;
        UNROLLED(i, 8) byte |= (unsigned)passing[threadIdx.x + i] << i;
        const_cast<uint8_t *>(work.encoding.flags)[(first + threadIdx.x) / 8] = (uint8_t)byte;
    }
}

/* A thread's elements, with zeros past the chunk's end. */
struct stretch {
    float at[STRETCH];
};

/* Reads the block's chunk through `staged`, which is free again afterwards. */
VEC_INLINE stretch load_stretch(const cuda_encoding &work, unsigned count, float *staged) {
    const sparse_source source =
        sparse_source_at(&work.encoding.source, (uint64_t)blockIdx.x * CHUNK_ELEMENTS);
    stretch x;
    /* An exact codec takes any 16 bits for a bf16, which a float carries unchanged. */
    const dtype type = source.gradient.dtype;
    with_format(work.exact && type == DTYPE_F16 ? DTYPE_BF16 : type, [&](auto format) {
        ALONG_STRETCH(turn) {
            const unsigned i = turn * CUDA_BLOCK_THREADS + threadIdx.x;
            x.at[turn] = i >= count   ? 0
                         : work.exact ? load_as(format.type, source.gradient.values, i)
                                      : load_corrected(format.type, &source, i);
        }
    });
    ALONG_STRETCH(turn) staged[staged_at(turn * CUDA_BLOCK_THREADS + threadIdx.x)] = x.at[turn];
    __syncthreads();
    ALONG_STRETCH(i) x.at[i] = staged[staged_at(threadIdx.x * STRETCH + i)];
    __syncthreads();
    return x;
}

VEC_INLINE unsigned bits_above(const stretch &x, int32_t limit) {
    unsigned bits = 0;
    ALONG_STRETCH(i) bits |= (unsigned)((int32_t)magnitude_of(x.at[i]) > limit) << i;
    return bits;
}

VEC_INLINE unsigned bits_nonzero(const stretch &x) {
    unsigned bits = 0;
    ALONG_STRETCH(i) bits |= (unsigned)(v_bits(x.at[i]) != 0) << i;
    return bits;
}

VEC_INLINE unsigned bits_of_blocks(const sparse_encoding &encoding, unsigned within) {
    const tiling tiles = tiling_of(&encoding.blocks);
    const uint64_t start = (uint64_t)blockIdx.x * CHUNK_ELEMENTS + threadIdx.x * STRETCH;
    unsigned bits = 0;
    for (unsigned i = 0; within >> i;) {
        const uint64_t row = (start + i) / tiles.columns, column = (start + i) % tiles.columns;
        const uint64_t tile = row / tiles.size * tiles.across + column / tiles.size;
        const uint64_t rest = tile_end(tiles, column - column % tiles.size, tiles.columns) - column;
        const unsigned length = rest < STRETCH ? (unsigned)rest : (unsigned)STRETCH;
        if (encoding.flags[tile / 8] >> tile % 8 & 1)
            bits |= ((1U << length) - 1) << i;
        i += length;
    }
    return bits;
}

/* Finds the k-th greatest magnitude bit by bit, unless a bar on the way parts exactly k. Padding
 * is last among the zeros, so it is never taken. */
VEC_INLINE unsigned bits_of_top(const stretch &x, unsigned k) {
    int32_t bar = 0;
    VEC_UNROLL(1)
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
        const unsigned reaching = bits_above(x, (bar | bit) - 1);
        const unsigned total = sum_over_block(__popc(reaching)).total;
        if (total == k)
            return reaching;
        bar |= total > k ? bit : 0;
    }
    unsigned bits = bits_above(x, bar);
    unsigned ties = bits_above(x, bar - 1) & ~bits;
    const unsigned wanted = k - sum_over_block(__popc(bits)).total;
    for (unsigned taken = sum_over_block(__popc(ties)).before; ties && taken < wanted; taken++) {
        bits |= ties & -ties;
        ties &= ties - 1;
    }
    return bits;
}

VEC_INLINE unsigned bits_selected(const cuda_encoding &work, const stretch &x, unsigned count) {
    switch (work.selection) {
    case GPU_KEEP_NONZERO:
        return bits_nonzero(x);
    case GPU_KEEP_ABOVE:
        return bits_above(x, limit_of(work.encoding.threshold));
    case GPU_KEEP_BLOCKS:
        return bits_of_blocks(work.encoding, bits_within(count));
    case GPU_KEEP_TOP:
        return bits_of_top(x, top_k_of(&work.encoding, count));
    default:
        return ~0U;
    }
}

/* A chunk's record, and this thread's part in it. */
struct own_record {
    record whole;
    unsigned bits, starts; /* its kept elements, and those that start a run */
    unsigned kept_before, runs_before;
};

/* Leaves every thread's bits in `mask`. */
VEC_INLINE own_record plan_record(bool packs, unsigned count, unsigned bits, uint16_t *mask) {
    mask[threadIdx.x] = (uint16_t)bits;
    __syncthreads();
    const unsigned starts = bits & ~(bits << 1 | (threadIdx.x ? mask[threadIdx.x - 1] >> 15 : 0));
    const running_sum both = sum_over_block(__popc(starts) << 16 | __popc(bits));
    return {smallest_record(packs, count, both.total & 0xffff, both.total >> 16), bits, starts,
            both.before & 0xffff, both.before >> 16};
}

VEC_INLINE void measure_record(const cuda_encoding &work) {
    __shared__ float staged[STAGED_FLOATS];
    __shared__ uint16_t mask[CUDA_BLOCK_THREADS];
    const unsigned count = chunk_length(work.encoding.elements, blockIdx.x);
    const stretch x = load_stretch(work, count, staged);
    if (!work.exact && bits_above(x, MAGNITUDE_INFINITE - 1))
        work.result->non_finite = 1;
    if (work.selection == GPU_KEEP_ALL)
        return;
    const unsigned bits = bits_selected(work, x, count) & bits_within(count);
    work.masks[(size_t)blockIdx.x * CUDA_BLOCK_THREADS + threadIdx.x] = (uint16_t)bits;
    const record whole = plan_record(work.encoding.format.packed, count, bits, mask).whole;
    if (threadIdx.x == 0) {
        work.offsets[blockIdx.x] = record_size(work.encoding.format.values, whole);
        atomicAdd(&work.result->kept, (unsigned long long)whole.kept);
    }
}

/* For one block. */
VEC_INLINE void place_records(const cuda_encoding &work) {
    const bool selects = work.selection != GPU_KEEP_ALL;
    const uint64_t chunks = selects ? chunks_in(work.encoding.elements) : 0;
    sparse_header header = {work.encoding.format, false, work.encoding.elements,
                            SPARSE_HEADER_SIZE};
    for (uint64_t first = 0; first < chunks; first += CUDA_BLOCK_THREADS) {
        const uint64_t own = first + threadIdx.x;
        const running_sum sizes = sum_over_block(own < chunks ? (unsigned)work.offsets[own] : 0);
        if (own < chunks)
            work.offsets[own] = header.size + sizes.before;
        header.size += sizes.total;
    }
    if (threadIdx.x || work.result->non_finite)
        return;
    if (!selects || header.size >= work.dense.size) {
        header = work.dense;
        work.result->kept = header.elements;
    }
    work.result->dense = header.dense;
    work.result->size = header.size;
    const wire_header wire = wire_header_of(&header);
    uint64_t words[SPARSE_HEADER_SIZE / 8];
    memcpy(words, &wire, sizeof words);
    UNROLLED(w, SPARSE_HEADER_SIZE / 8) store_anywhere(work.out + 8 * w, words[w]);
}
