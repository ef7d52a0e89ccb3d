/* The update of bf16 and int8 state, as in small_state.c. Eight neighbouring threads share a block
 * of state, and find its largest value by shuffles. */
#pragma once

#include "kernels/codes.h"
#include "kernels/cuda/update.cuh"

VEC_INLINE bool uses_slot(const update &u, unsigned slot) {
    return u.coefficients.slots >> slot & 1;
}
VEC_INLINE bool is_squares(const update &u, unsigned slot) {
    return u.coefficients.squares >> slot & 1;
}

/* Every thread of the warp must call it. `threads` of them share a block. */
VEC_INLINE uint8_t scale_among(unsigned threads, bool squares, unsigned most) {
    VEC_UNROLL(5)
    for (unsigned flips = 1; flips < threads; flips *= 2)
        most = max(most, __shfl_xor_sync(~0U, most, (int)flips));
    return scale_for(squares, (uint16_t)most);
}

/* Codes fill `x` and `y`, and `z` is their scale. */
VEC_INLINE uint4 load_slot_group(const update &u, unsigned s, place at) {
    if (!uses_slot(u, s))
        return {};
    if (u.format == STATE_BF16)
        return load_group(u.slots[s], sizeof(uint16_t), at).low;
    const uint2 codes = __ldcs((const uint2 *)((const uint8_t *)u.slots[s] + at.low));
    return {codes.x, codes.y, u.scales[s][at.low / STATE_BLOCK], 0};
}

/* Calls `function` with the format, and whether the slot holds squares, as constants. */
template <typename Function>
VEC_INLINE void with_slot_kind(const update &u, unsigned s, Function function) {
    if (u.format == STATE_INT8)
        is_squares(u, s) ? function(STATE_INT8, true) : function(STATE_INT8, false);
    else
        is_squares(u, s) ? function(STATE_BF16, true) : function(STATE_BF16, false);
}

VEC_INLINE unpacked<float> decode_slot_group(const update &u, unsigned s, uint4 stored) {
    unpacked<float> values = {};
    const auto halves = unpack<uint16_t>({stored, {}});
    const auto codes = unpack<uint8_t>({stored, {}});
    if (uses_slot(u, s))
        with_slot_kind(u, s, [&](state_format format, bool squares) {
            const vh base = base_of((uint8_t)stored.z);
            UNROLLED(i, GROUP)
            widen(format == STATE_INT8 ? load_codes(squares, codes.at + i, base) : halves.at[i],
                  values.at + i);
        });
    return values;
}

VEC_INLINE void store_slot_group(const update &u, unsigned s, place at,
                                 const unpacked<float> &values, const unpacked<vi> &noise) {
    with_slot_kind(u, s, [&](state_format format, bool squares) {
        unpacked<rounded> fresh;
        UNROLLED(i, GROUP) fresh.at[i] = round_with(values.at + i, noise.at + i);
        if (format == STATE_BF16) {
            unpacked<uint16_t> halves;
            UNROLLED(i, GROUP) halves.at[i] = to_bf16(squares, fresh.at[i]);
            return store_group(u.slots[s], sizeof(uint16_t), at, pack(halves));
        }
        vh most = 0;
        UNROLLED(i, GROUP) most = vh_max(most, magnitude_of(fresh.at[i]));
        const uint8_t scale = scale_among(STATE_BLOCK / GROUP, squares, most);
        uint32_t words[2] = {};
        UNROLLED(i, GROUP)
        words[i / 4] |= (uint32_t)to_code(squares, fresh.at[i], base_of(scale)) << i % 4 * 8;
        __stcs((uint2 *)((uint8_t *)u.slots[s] + at.low), make_uint2(words[0], words[1]));
        if (at.low % STATE_BLOCK == 0)
            u.scales[s][at.low / STATE_BLOCK] = scale;
    });
}

template <rule_body Apply>
VEC_INLINE void update_small_group(const update &u, float factor, place at) {
    const packed_gradient incoming = load_gradient_group(u.gradient, at);
    const packed weights = load_group(u.weights, dtype_size(u.dtype), at);
    const packed kept = load_group(u.master, master_size(u.dtype), at);
    uint4 stored[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) stored[s] = load_slot_group(u, s, at);

    const unpacked<float> gradients = decode_gradient(u.gradient, incoming);
    unpacked<float> masters = decode_masters(u.dtype, weights, kept);
    unpacked<float> state[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) state[s] = decode_slot_group(u, s, stored[s]);
    step_group<Apply>(u.coefficients, factor, gradients, masters, state);
    store_masters(u, at, masters);

    const vi drawn = noise_of_block(u.format, u.noise_key, u.first + at.low);
    unpacked<vi> noise;
    UNROLLED(i, GROUP) noise.at[i] = drawn ^ noise_of_place(u.format, at.low % STATE_BLOCK + i);
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (uses_slot(u, s))
            store_slot_group(u, s, at, state[s], noise);
    }
}

/* Updates the weight, and leaves the new state in `fresh`. */
template <rule_body Apply>
VEC_INLINE void update_small_element(const update &u, float factor, size_t i, rounded *fresh) {
    float slots[RULE_MAX_SLOTS] = {};
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (uses_slot(u, s))
            load_slot(u.format, is_squares(u, s), u.slots[s], i,
                      base_of(u.format == STATE_INT8 ? u.scales[s][i / STATE_BLOCK] : 0),
                      slots + s);
    }
    const float gradient = load_gradient(u.gradient.dtype, &u.gradient, i);
    const float weight = load_master(u.dtype, u.weights, u.master, i);
    store_master(u.dtype, u.weights, u.master, i,
                 step<Apply>(u.coefficients, factor, weight, gradient, slots));
    const vi noise = noise_of_block(u.format, u.noise_key, u.first + i) ^
                     noise_of_place(u.format, i % STATE_BLOCK);
    UNROLLED(s, RULE_MAX_SLOTS) fresh[s] = round_with(slots + s, &noise);
}

/* A whole warp takes the block of state at `start`, as far as `end`, element by element. */
template <rule_body Apply>
VEC_INLINE void update_last_block(const update &u, float factor, size_t start, size_t end) {
    enum { TURNS = STATE_BLOCK / WARP_THREADS };
    const size_t first = start + threadIdx.x % WARP_THREADS;
    rounded fresh[TURNS][RULE_MAX_SLOTS] = {};
    UNROLLED(turn, TURNS) {
        if (first + turn * WARP_THREADS < end)
            update_small_element<Apply>(u, factor, first + turn * WARP_THREADS, fresh[turn]);
    }
    __syncwarp(); /* all have read the scales */
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (!uses_slot(u, s))
            continue;
        vh most = 0;
        UNROLLED(turn, TURNS) most = vh_max(most, magnitude_of(fresh[turn][s]));
        const uint8_t scale = scale_among(WARP_THREADS, is_squares(u, s), most);
        if (u.format == STATE_INT8 && first == start)
            u.scales[s][start / STATE_BLOCK] = scale;
        UNROLLED(turn, TURNS) {
            if (first + turn * WARP_THREADS < end)
                store_slot(u.format, is_squares(u, s), u.slots[s], first + turn * WARP_THREADS,
                           base_of(scale), fresh[turn][s]);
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
