/* The update of bf16 and int8 state, as in small_state.c. Eight neighbouring threads share a block
 * of state, and find its largest value by shuffles. */
#pragma once

#include "kernels/codes.h"
#include "kernels/cuda/update.cuh"
#include "kernels/noise.h"

VEC_INLINE bool uses_slot(const update &u, unsigned slot) {
    return u.coefficients.slots >> slot & 1;
}
VEC_INLINE bool is_squares(const update &u, unsigned slot) {
    return u.coefficients.squares >> slot & 1;
}

/* The noise of element `i` of a piece. */
VEC_INLINE uint32_t draw_for(const update &u, size_t i) {
    return (uint32_t)noise_mix(u.noise_key, (u.first + i) / STATE_BLOCK);
}

/* Every thread of the warp must call it. `threads` of them share a block. */
VEC_INLINE uint32_t scale_among(unsigned threads, bool squares, uint32_t most) {
    VEC_UNROLL(5)
    for (unsigned flips = 1; flips < threads; flips *= 2)
        most = max(most, __shfl_xor_sync(~0U, most, (int)flips));
    return scale_for(squares, most);
}

/* Codes fill `x` and `y`, and `z` is their scale. */
VEC_INLINE uint4 load_slot(const update &u, unsigned s, place at) {
    if (!uses_slot(u, s))
        return {};
    if (u.format == STATE_BF16)
        return load_group(u.slots[s], sizeof(uint16_t), at).low;
    const uint2 codes = __ldcs((const uint2 *)((const uint8_t *)u.slots[s] + at.low));
    return {codes.x, codes.y, u.scales[s][at.low / STATE_BLOCK], 0};
}

/* Calls `function` with whether the slot holds squares, as a constant. */
template <typename Function>
VEC_INLINE void with_squares(const update &u, unsigned s, Function function) {
    if (is_squares(u, s))
        function(true);
    else
        function(false);
}

VEC_INLINE unpacked<float> decode_slot(const update &u, unsigned s, uint4 stored) {
    unpacked<float> values = {};
    if (!uses_slot(u, s))
        return values;
    if (u.format == STATE_BF16) {
        const auto halves = unpack<uint16_t>({stored, {}});
        UNROLLED(i, GROUP) values.at[i] = load_as(DTYPE_BF16, halves.at, i);
        return values;
    }
    const auto codes = unpack<uint8_t>({stored, {}});
    with_squares(u, s, [&](bool squares) {
        UNROLLED(i, GROUP) values.at[i] = decode(squares, codes.at + i, stored.z);
    });
    return values;
}

VEC_INLINE void store_slot(const update &u, unsigned s, place at, const unpacked<float> &values,
                           uint32_t draw) {
    const unsigned first = at.low % STATE_BLOCK;
    with_squares(u, s, [&](bool squares) {
        if (u.format == STATE_BF16) {
            unpacked<uint16_t> halves;
            UNROLLED(i, GROUP) {
                const vi noise = noise_for(squares, noise_at(draw, first + i), BF16_SHIFT);
                vi_store_high(halves.at + i, round_to_bf16(squares, values.at[i], noise));
            }
            return store_group(u.slots[s], sizeof(uint16_t), at, pack(halves));
        }
        uint32_t most = 0;
        UNROLLED(i, GROUP) most = max(most, magnitude_of(values.at[i]));
        const uint32_t scale = scale_among(STATE_BLOCK / GROUP, squares, most);
        uint32_t words[2] = {};
        UNROLLED(i, GROUP) {
            const vi noise = noise_for(squares, noise_at(draw, first + i), CODE_SHIFT);
            words[i / 4] |= encode(squares, values.at[i], noise, scale) << i % 4 * 8;
        }
        __stcs((uint2 *)((uint8_t *)u.slots[s] + at.low), make_uint2(words[0], words[1]));
        if (first == 0)
            u.scales[s][at.low / STATE_BLOCK] = (uint8_t)scale;
    });
}

template <rule_body Apply>
VEC_INLINE void update_small_group(const update &u, float factor, place at) {
    const packed_gradient incoming = load_gradient_group(u.gradient, at);
    const packed weights = load_group(u.weights, dtype_size(u.dtype), at);
    const packed kept = load_group(u.master, master_size(u.dtype), at);
    uint4 stored[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) stored[s] = load_slot(u, s, at);

    const unpacked<float> gradients = decode_gradient(u.gradient, incoming);
    unpacked<float> masters = decode_masters(u.dtype, weights, kept);
    unpacked<float> state[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) state[s] = decode_slot(u, s, stored[s]);
    step_group<Apply>(u.coefficients, factor, gradients, masters, state);

    store_masters(u, at, masters);
    const uint32_t draw = draw_for(u, at.low);
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (uses_slot(u, s))
            store_slot(u, s, at, state[s], draw);
    }
}

/* Updates the weight, and leaves the new state in `slots`. */
template <rule_body Apply>
VEC_INLINE void update_small_element(const update &u, float factor, size_t i, float *slots) {
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (uses_slot(u, s))
            slots[s] = u.format == STATE_BF16
                           ? load_as(DTYPE_BF16, u.slots[s], i)
                           : decode(is_squares(u, s), (const uint8_t *)u.slots[s] + i,
                                    u.scales[s][i / STATE_BLOCK]);
    }
    const float gradient = load_gradient(u.gradient.dtype, &u.gradient, i);
    const float weight = load_master(u.dtype, u.weights, u.master, i);
    store_master(u.dtype, u.weights, u.master, i,
                 step<Apply>(u.coefficients, factor, weight, gradient, slots));
}

/* A whole warp takes the block of state at `start`, as far as `end`, element by element. */
template <rule_body Apply>
VEC_INLINE void update_last_block(const update &u, float factor, size_t start, size_t end) {
    enum { TURNS = STATE_BLOCK / WARP_THREADS };
    const unsigned thread = threadIdx.x % WARP_THREADS;
    float slots[TURNS][RULE_MAX_SLOTS] = {};
    UNROLLED(turn, TURNS) {
        const size_t i = start + turn * WARP_THREADS + thread;
        if (i < end)
            update_small_element<Apply>(u, factor, i, slots[turn]);
    }
    const uint32_t draw = draw_for(u, start);
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (!uses_slot(u, s))
            continue;
        const bool squares = is_squares(u, s);
        uint32_t most = 0;
        UNROLLED(turn, TURNS) most = max(most, magnitude_of(slots[turn][s]));
        const uint32_t scale = scale_among(WARP_THREADS, squares, most);
        if (u.format == STATE_INT8 && thread == 0)
            u.scales[s][start / STATE_BLOCK] = (uint8_t)scale;
        UNROLLED(turn, TURNS) {
            const unsigned at = turn * WARP_THREADS + thread;
            if (start + at < end)
                store_rounded(u.format, squares, u.slots[s], start + at, slots[turn][s],
                              noise_at(draw, at), scale);
        }
    }
}

/* Like sweep(), but that a warp stays together to the end. */
template <rule_body Apply> VEC_INLINE void update_small_chunk(const cuda_pass &pass) {
    const chunk work = find_chunk(pass, blockIdx.x);
    const update &u = work.piece->update;
    const unsigned thread = threadIdx.x % WARP_THREADS;
    unsigned done = (threadIdx.x - thread) * GROUP;
    VEC_UNROLL(1)
    for (; done + WARP_THREADS * GROUP <= work.count; done += CUDA_BLOCK_THREADS * GROUP)
        update_small_group<Apply>(u, pass.factor,
                                  place_among(WARP_THREADS, thread, work.start + done, false));
    VEC_UNROLL(1)
    for (; done < work.count; done += STATE_BLOCK)
        update_last_block<Apply>(u, pass.factor, work.start + done, work.start + work.count);
}
