/* The sparse manager's threshold, on a gradient plus its residual. A block takes a chunk. */
#pragma once

#include "kernels/cuda/gradients.cuh"
#include "kernels/cuda/pieces.cuh"
#include "kernels/lanes.h"
#include "kernels/sparse/moments.h"
#include "kernels/sparse/numbers.h"

VEC_INLINE bool passes(float x, float threshold) { return !(fabsf(x) <= threshold); }

VEC_INLINE unpacked<float> corrected_group(const sparse_source &source, place at) {
    const packed_gradient group = load_gradient_group(source.gradient, at);
    const auto residual = unpack<float>(load_group(source.residual, sizeof(float), at));
    unpacked<float> x = decode_gradient(source.gradient, group);
    UNROLLED(i, GROUP) x.at[i] = v_fma(x.at[i], source.scale, residual.at[i]);
    return x;
}

/* The block's own chunk, whose source starts at its first element. */
struct sifted_part {
    sparse_source source;
    float threshold;
    chunk elements;
};

VEC_INLINE sifted_part own_part(const cuda_sifting &work) {
    const cuda_sifted &piece =
        find_row(work.pieces, (unsigned)work.piece_count, &cuda_sifted::first_chunk, blockIdx.x);
    const size_t start = (blockIdx.x - piece.first_chunk) * CHUNK_ELEMENTS;
    const size_t left = piece.count - start;
    return {sparse_source_at(&piece.source, start),
            piece.threshold,
            {nullptr, 0, left < CHUNK_ELEMENTS ? (unsigned)left : (unsigned)CHUNK_ELEMENTS}};
}

VEC_INLINE void split_chunk(const cuda_sifting &work) {
    const sifted_part own = own_part(work);
    float *const kept = work.kept + (size_t)blockIdx.x * CHUNK_ELEMENTS;
    float *const residual = const_cast<float *>(own.source.residual);
    sweep(
        own.elements, is_all_fp32(own.source.gradient),
        [&](place at) {
            unpacked<float> x = corrected_group(own.source, at), left;
            UNROLLED(i, GROUP) {
                const bool keeps = passes(x.at[i], own.threshold);
                left.at[i] = keeps ? 0 : x.at[i];
                x.at[i] = keeps ? x.at[i] : 0;
            }
            store_group(kept, sizeof(float), at, pack(x));
            store_group(residual, sizeof(float), at, pack(left));
        },
        [&](size_t i) {
            const float x = load_corrected(own.source.gradient.dtype, &own.source, i);
            kept[i] = passes(x, own.threshold) ? x : 0;
            residual[i] = passes(x, own.threshold) ? 0 : x;
        });
}

/* total_of_lanes() for the elements of `x` that pass, or for the others. */
VEC_INLINE double total_of_side(float *lanes, const float *x, unsigned count, float threshold,
                                bool side) {
    const bool overflows = isinf(fold_lanes(lanes));
    double sum = overflows ? 0 : lanes[0];
    for (unsigned i = 0; overflows && i < count; i++)
        sum += passes(x[i], threshold) == side ? (double)x[i] * x[i] : 0;
    return sum;
}

/* The sums have the CPU's order, so each lane has one thread. Other warps make the mask meanwhile.
 */
VEC_INLINE void measure_chunk(const cuda_sifting &work) {
    enum { SUMS, SQUARES, KEPT, LEFT, KINDS, MASK_BITS = 32 };
    __shared__ float x[CHUNK_ELEMENTS];
    __shared__ float lanes[KINDS][SUM_LANES];
    const sifted_part own = own_part(work);
    const unsigned count = own.elements.count;
    sweep(
        own.elements, is_all_fp32(own.source.gradient),
        [&](place at) {
            const unpacked<float> group = corrected_group(own.source, at);
            UNROLLED(i, HALF_GROUP) {
                x[at.low + i] = group.at[i];
                x[at.high + i] = group.at[HALF_GROUP + i];
            }
        },
        [&](size_t i) { x[i] = load_corrected(own.source.gradient.dtype, &own.source, i); });
    __syncthreads();

    cuda_measures &out = work.measures[blockIdx.x];
    const unsigned word = threadIdx.x - SUM_LANES;
    if (threadIdx.x < SUM_LANES) {
        float sum = 0, squares = 0, kept = 0, left = 0;
        for (unsigned i = threadIdx.x; i < count; i += SUM_LANES) {
            const bool keeps = passes(x[i], own.threshold);
            sum += x[i];
            squares = v_fma(x[i], x[i], squares);
            kept = keeps ? v_fma(x[i], x[i], kept) : kept;
            left = keeps ? left : v_fma(x[i], x[i], left);
        }
        lanes[SUMS][threadIdx.x] = sum;
        lanes[SQUARES][threadIdx.x] = squares;
        lanes[KEPT][threadIdx.x] = kept;
        lanes[LEFT][threadIdx.x] = left;
    } else if (word < CHUNK_ELEMENTS / MASK_BITS) {
        uint32_t bits = 0;
        for (unsigned turn = 0; turn < MASK_BITS; turn++) {
            const unsigned bit = (word + turn) % MASK_BITS; /* each thread in another bank */
            const unsigned i = word * MASK_BITS + bit;
            bits |= (uint32_t)(i < count && passes(x[i], own.threshold)) << bit;
        }
        out.mask[word] = bits;
    }
    __syncthreads();

    if (threadIdx.x == 0)
        out.moments = moments_of_lanes(lanes[SUMS], lanes[SQUARES], x, count);
    else if (threadIdx.x == WARP_THREADS)
        out.kept_squares = total_of_side(lanes[KEPT], x, count, own.threshold, true);
    else if (threadIdx.x == 2 * WARP_THREADS)
        out.left_squares = total_of_side(lanes[LEFT], x, count, own.threshold, false);
}
