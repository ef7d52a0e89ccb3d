/* Storing gradients in fp32. A block takes a chunk. */
#pragma once

#include "kernels/cuda/gradients.cuh"
#include "kernels/cuda/pieces.cuh"

VEC_INLINE void accumulate_group(const gradient &source, float *sum, place at) {
    unpacked<float> values = decode_gradient(source, load_gradient_group(source, at));
    UNROLLED(i, GROUP) values.at[i] = canonical(values.at[i]);
    store_group(sum, sizeof(float), at, pack(values));
}

VEC_INLINE void accumulate_chunk(const cuda_pass &pass) {
    const chunk work = find_chunk(pass, blockIdx.x);
    const gradient source = work.piece->update.gradient;
    float *const sum = work.piece->sum;
    if (!sum)
        return;
    sweep(
        work, is_all_fp32(source), [&](place at) { accumulate_group(source, sum, at); },
        [&](size_t i) { sum[i] = canonical(load_gradient(source.dtype, &source, i)); });
}
