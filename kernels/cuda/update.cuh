/* The whole step in one pass, as in variant.c: unscale, clip, rule, cast. A block takes a chunk. */
#pragma once

#include "kernels/cuda/gradients.cuh"
#include "kernels/cuda/pieces.cuh"

typedef vf rule_body(const coefficients *, vf weight, vf gradient, vf *slots);

VEC_INLINE size_t slot_size(const update &u, unsigned slot) {
    return u.coefficients.slots >> slot & 1 ? sizeof(float) : 0;
}

template <rule_body Apply>
VEC_INLINE float step(const coefficients &c, float factor, float weight, float gradient,
                      float *slots) {
    weight = Apply(&c, weight, gradient * (c.maximize ? -factor : factor), slots);
    UNROLLED(s, RULE_MAX_SLOTS) slots[s] = canonical(slots[s]);
    return canonical(weight);
}

template <rule_body Apply> VEC_INLINE void update_element(const update &u, float factor, size_t i) {
    const float gradient = load_gradient(u.gradient.dtype, &u.gradient, i);
    const float weight = load_master(u.dtype, u.weights, u.master, i);
    float slots[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) slots[s] = slot_size(u, s) ? ((const float *)u.slots[s])[i] : 0;
    store_master(u.dtype, u.weights, u.master, i,
                 step<Apply>(u.coefficients, factor, weight, gradient, slots));
    UNROLLED(s, RULE_MAX_SLOTS) {
        if (slot_size(u, s))
            ((float *)u.slots[s])[i] = slots[s];
    }
}

VEC_INLINE unpacked<float> decode_masters(dtype type, const packed &weights, const packed &kept) {
    unpacked<float> masters;
    with_format(type, [&](auto format) {
        const auto w = unpack<typename decltype(format)::element>(weights);
        const auto k = unpack<typename decltype(format)::master>(kept);
        UNROLLED(i, GROUP) masters.at[i] = load_master(format.type, w.at, k.at, i);
    });
    return masters;
}

VEC_INLINE void store_masters(const update &u, place at, const unpacked<float> &masters) {
    with_format(u.dtype, [&](auto format) {
        unpacked<typename decltype(format)::element> w;
        unpacked<typename decltype(format)::master> k = {};
        UNROLLED(i, GROUP) store_master(format.type, w.at, k.at, i, masters.at[i]);
        store_group(u.weights, dtype_size(format.type), at, pack(w));
        store_group(u.master, master_size(format.type), at, pack(k));
    });
}

template <rule_body Apply>
VEC_INLINE void step_group(const coefficients &c, float factor, const unpacked<float> &gradients,
                           unpacked<float> &masters, unpacked<float> *state) {
    UNROLLED(i, GROUP) {
        float slots[RULE_MAX_SLOTS];
        UNROLLED(s, RULE_MAX_SLOTS) slots[s] = state[s].at[i];
        masters.at[i] = step<Apply>(c, factor, masters.at[i], gradients.at[i], slots);
        UNROLLED(s, RULE_MAX_SLOTS) state[s].at[i] = slots[s];
    }
}

/* Only the decoding is specialised by dtype. A whole block takes the same branches, which cost
 * little beside the memory traffic, and each rule is compiled once instead of 21 times. */
template <rule_body Apply> VEC_INLINE void update_group(const update &u, float factor, place at) {
    const packed_gradient incoming = load_gradient_group(u.gradient, at);
    const packed weights = load_group(u.weights, dtype_size(u.dtype), at);
    const packed kept = load_group(u.master, master_size(u.dtype), at);
    unpacked<float> state[RULE_MAX_SLOTS];
    UNROLLED(s, RULE_MAX_SLOTS) {
        state[s] = unpack<float>(load_group(u.slots[s], slot_size(u, s), at));
    }

    const unpacked<float> gradients = decode_gradient(u.gradient, incoming);
    unpacked<float> masters = decode_masters(u.dtype, weights, kept);
    step_group<Apply>(u.coefficients, factor, gradients, masters, state);

    store_masters(u, at, masters);
    UNROLLED(s, RULE_MAX_SLOTS) store_group(u.slots[s], slot_size(u, s), at, pack(state[s]));
}

template <rule_body Apply> VEC_INLINE void update_chunk(const cuda_pass &pass) {
    const chunk work = find_chunk(pass, blockIdx.x);
    /* No copy: its fields come from the cache as needed, and leave the registers to the data. */
    const update &u = work.piece->update;
    sweep(
        work, u.dtype == DTYPE_F32 && is_all_fp32(u.gradient),
        [&](place at) { update_group<Apply>(u, pass.factor, at); },
        [&](size_t i) { update_element<Apply>(u, pass.factor, i); });
}
