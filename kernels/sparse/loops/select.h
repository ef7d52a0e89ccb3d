/* Reading a source, and finding what passes a threshold. */
#pragma once

#include "kernels/sparse/loops/words.h"

/* `source` is a copy, which no store can alias, so it stays in registers. */
VEC_INLINE bool correct_as(enum dtype dtype, const struct sparse_source source, size_t count,
                           float *x) {
    vi most = vi_set(0);
    for (size_t i = 0; i < count; i += WORD) {
        fetch_ahead(source.gradient.values, i, dtype_size(dtype));
        fetch_ahead(source.residual, i, sizeof(float));
        ACROSS_WORD(v) {
            const vf value = load_corrected(dtype, &source, i + v);
            most = vi_max(most, magnitude_of(value));
            v_store(x + i + v, value);
        }
    }
    return vi_most(most) < MAGNITUDE_INFINITE;
}

LOOP bool correct(const struct sparse_source *source, size_t count, float *x) {
    if (WITH_DTYPE(source->gradient.dtype, correct_as, *source, count, x))
        return true;
    for (size_t i = 0; i < count; i += VEC_WIDTH)
        v_store(x + i, canonical(v_load(x + i)));
    return false;
}

/* Element i goes to lane i % WORD, whatever the vector width. */
LOOP void moments(const float *x, size_t count, float sums[WORD], float squares[WORD]) {
    enum { AT_ONCE = 4 }; /* vectors, so that their sums fit in registers and hide each other */
    for (size_t lane = 0; lane < WORD; lane += (size_t)AT_ONCE * VEC_WIDTH) {
        vf sum[AT_ONCE], square[AT_ONCE];
        for (size_t v = 0; v < AT_ONCE; v++)
            sum[v] = square[v] = v_set(0);
        for (size_t i = lane; i < count; i += WORD) {
            VEC_UNROLL(4)
            for (size_t v = 0; v < AT_ONCE; v++) {
                const vf value = v_load(x + i + v * VEC_WIDTH);
                sum[v] = sum[v] + value;
                square[v] = v_fma(value, value, square[v]);
            }
        }
        for (size_t v = 0; v < AT_ONCE; v++) {
            v_store(sums + lane + v * VEC_WIDTH, sum[v]);
            v_store(squares + lane + v * VEC_WIDTH, square[v]);
        }
    }
}

LOOP void add_squares(const float *x, size_t count, float *sums) {
    for (size_t i = 0; i < count; i += VEC_WIDTH)
        v_store(sums + i, v_fma(v_load(x + i), v_load(x + i), v_load(sums + i)));
}

/* With `signs`, it compares all the bits, as unsigned numbers. */
VEC_INLINE void select_greater(bool signs, const float *x, size_t count, int32_t limit,
                               struct sparse_mask *mask) {
    const uint32_t flip = signs ? 0x80000000 : 0;
    unsigned kept = 0;
    for (size_t i = 0; i < count; i += WORD) {
        uint64_t word = 0;
        ACROSS_WORD(v) {
            const vf value = v_load(x + i + v);
            const vi key = signs ? vi_xor(v_bits(value), vi_set(flip)) : magnitude_of(value);
            word |= (uint64_t)vm_bits(vi_greater(key, vi_set((uint32_t)limit ^ flip))) << v;
        }
        mask->words[i / WORD] = word;
        kept += ones_in(word);
    }
    memset(mask->words + count / WORD, 0, (CHUNK_ELEMENTS - count) / 8);
    mask->kept = kept;
}

LOOP void above(const float *x, size_t count, int32_t limit, struct sparse_mask *mask) {
    select_greater(false, x, count, limit, mask);
}

LOOP void nonzero(const float *x, size_t count, struct sparse_mask *mask) {
    select_greater(true, x, count, 0, mask);
}
