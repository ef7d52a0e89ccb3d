/* Noise for stochastic rounding: a pure function of a key and a position, so it has the same bits
 * wherever, and however often, it is worked out. */
#pragma once

#include "kernels/vec/vec.h"

/* 2^64 divided by the golden ratio. Its multiples spread as evenly as any number's can. */
#define NOISE_STRIDE UINT64_C(0x9e3779b97f4a7c15)

/* Every bit of the result depends on every bit of both. Keys are built by nesting calls. */
VEC_INLINE uint64_t noise_mix(uint64_t key, uint64_t number) {
    uint64_t x = key + (number + 1) * NOISE_STRIDE;
    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return x ^ x >> 32;
}

/* 32 bits for each of a block's elements from `i` on, where `draw` is noise_mix(key, block).
 *
 * Each element's bits are uniform, and independent from one draw to the next, which is all that
 * unbiased rounding needs. Those of one block are evenly spread instead of independent, so that
 * they cost one addition. */
VEC_INLINE vi noise_at(uint32_t draw, uint32_t i) {
    const uint32_t stride = (uint32_t)(NOISE_STRIDE >> 32);
    return vi_add(vi_set(draw), vi_mul(vi_add(vi_set(i), vi_lanes()), vi_set(stride)));
}
