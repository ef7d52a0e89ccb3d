/* How one launch is shared out over many tensors. */
#pragma once

#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/launch.h"

enum { WARP_THREADS = 32 };

/* The last row whose member `first` is at most `index`. Blocks that run together take nearly the
 * same path, so most probes hit the first-level cache. */
template <typename Row>
VEC_INLINE const Row &find_row(const Row *rows, unsigned count, uint64_t Row::*first,
                               uint64_t index) {
    while (count > 1) {
        const unsigned half = count / 2;
        if (__ldg(&(rows[half].*first)) <= index)
            rows += half;
        count -= half;
    }
    return *rows;
}

/* Elements [start, start + count) of a piece. */
struct chunk {
    const cuda_piece *piece;
    size_t start;
    unsigned count;
};

VEC_INLINE chunk find_chunk(const cuda_pass &pass, uint64_t index) {
    const cuda_piece &piece =
        find_row(pass.pieces, (unsigned)pass.piece_count, &cuda_piece::first_chunk, index);
    const size_t start = (index - piece.first_chunk) * CHUNK_ELEMENTS;
    const size_t left = piece.count - start;
    return {&piece, start, left < CHUNK_ELEMENTS ? (unsigned)left : (unsigned)CHUNK_ELEMENTS};
}

/* Shares a chunk out over the block. A warp takes a group per thread at a time. What is too short
 * for that goes element by element, so no access passes the end of the piece. */
template <typename OnGroup, typename OnElement>
VEC_INLINE void sweep(const chunk &work, bool all_fp32, OnGroup on_group, OnElement on_element) {
    const unsigned thread = threadIdx.x % WARP_THREADS;
    unsigned done = (threadIdx.x - thread) * GROUP;
    VEC_UNROLL(1)
    for (; done + WARP_THREADS * GROUP <= work.count; done += CUDA_BLOCK_THREADS * GROUP)
        on_group(place_among(WARP_THREADS, thread, work.start + done, all_fp32));
    VEC_UNROLL(1)
    for (unsigned i = done + thread; i < work.count; i += WARP_THREADS)
        on_element(work.start + i);
}
