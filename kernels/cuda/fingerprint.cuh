/* A range's fingerprint is a sum modulo 2^64, so blocks may add their shares in any order. It has a
 * term for the size, and one for each 64-bit word of the range, padded with zeros to a whole unit:
 * the word, keyed by its position, and scrambled.
 *
 * Scrambling is one to one, so a change within one word always shows. Other changes go unseen by a
 * chance near 2^-64, unless they were crafted to. */
#pragma once

#include "kernels/cuda/pieces.cuh"
#include "kernels/cuda/spans.cuh"

/* SplitMix64's increment and output function (Steele, Lea and Flood, 2014). */
constexpr uint64_t POSITION_KEY = 0x9e3779b97f4a7c15;

VEC_INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

VEC_INLINE uint64_t hash_unit(span part, unsigned offset, uint4 unit) {
    if (offset >= part.size)
        return 0;
    const uint64_t key = ((part.start + offset) / sizeof(uint64_t) + 1) * POSITION_KEY;
    return scramble(((uint64_t)unit.y << 32 | unit.x) ^ key) +
           scramble(((uint64_t)unit.w << 32 | unit.z) ^ (key + POSITION_KEY));
}

/* Adds every thread's `share` to the range's fingerprint. The whole block must call it. */
VEC_INLINE void add_to_print(const cuda_range &range, span part, uint64_t share) {
    __shared__ uint64_t shares[CUDA_BLOCK_THREADS];
    shares[threadIdx.x] = share;
    __syncthreads();
    if (threadIdx.x >= WARP_THREADS)
        return;
    unsigned long long sum = 0;
    UNROLLED(warp, CUDA_BLOCK_THREADS / WARP_THREADS) {
        sum += shares[warp * WARP_THREADS + threadIdx.x];
    }
    for (unsigned distance = WARP_THREADS / 2; distance > 0; distance /= 2)
        sum += __shfl_down_sync(~0U, sum, distance);
    if (threadIdx.x == 0)
        atomicAdd((unsigned long long *)range.print,
                  sum + (part.start == 0 ? scramble(range.size) : 0));
}

VEC_INLINE void fingerprint_block(const cuda_ranges &all) {
    const cuda_range range =
        find_row(all.ranges, (unsigned)all.count, &cuda_range::first_block, blockIdx.x);
    const span part = span_of(range, blockIdx.x);
    uint64_t share = 0;
    VEC_UNROLL(1)
    for (unsigned batch = 0; batch < part.size; batch += BATCH_BYTES) {
        uint4 units[BATCH_UNITS];
        UNROLLED(k, BATCH_UNITS) units[k] = load_unit(range.data, part, unit_offset(batch, k));
        UNROLLED(k, BATCH_UNITS) share += hash_unit(part, unit_offset(batch, k), units[k]);
    }
    add_to_print(range, part, share);
}
