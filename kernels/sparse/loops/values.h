/* Between floats and a payload's values, but for those of two bits. */
#pragma once

#include "kernels/sparse/loops/words.h"

_Static_assert((int)INT8_BLOCK == WORD, "padding to a word must not add a scale");

/* Processors differ only in the NaN that they make of an fp16 one. */
VEC_INLINE void load_loop(enum dtype dtype, const void *values, size_t count, float *x) {
    for (size_t i = 0; i < count; i += WORD) {
        fetch_ahead(values, i, dtype_size(dtype));
        ACROSS_WORD(v) {
            const vf value = load_as(dtype, values, i + v);
            v_store(x + i + v, dtype == DTYPE_F16 ? canonical(value) : value);
        }
    }
}

LOOP void load(enum dtype dtype, const void *values, size_t count, float *x) {
    WITH_DTYPE(dtype, load_loop, values, count, x);
}

VEC_INLINE void store_loop(enum dtype dtype, const float *x, size_t count, void *values) {
    for (size_t i = 0; i < count; i += VEC_WIDTH)
        store_as(dtype, values, i, v_load(x + i));
}

LOOP void store(enum dtype dtype, const float *x, size_t count, void *values) {
    WITH_DTYPE(dtype, store_loop, x, count, values);
}

VEC_INLINE void pack_floats(enum dtype dtype, const float *x, size_t count, void *out,
                            float *left) {
    for (size_t i = 0; i < count; i += VEC_WIDTH) {
        const vf value = v_load(x + i);
        const vf sent = sent_as(dtype, value);
        if (dtype == DTYPE_BF16)
            vi_store_high((uint16_t *)out + i, v_bits(sent));
        else
            store_as(dtype, out, i, sent);
        if (left)
            v_store(left + i, canonical(value - sent));
    }
}

VEC_INLINE void pack_int8(const float *x, size_t count, void *out, float *left) {
    const size_t blocks = count / WORD;
    float scales[CHUNK_WORDS] = {0};
    uint16_t halves[CHUNK_WORDS];
    for (size_t b = 0; b < blocks; b++) {
        vi most = vi_set(0);
        ACROSS_WORD(v) most = vi_max(most, magnitude_of(v_load(x + b * WORD + v)));
        const int32_t bits = vi_most(most);
        memcpy(&scales[b], &bits, sizeof bits);
    }
    for (size_t b = 0; b < blocks; b += VEC_WIDTH) {
        const vf scale = int8_scale(v_load(scales + b));
        v_store(scales + b, scale);
        vi_store_high(halves + b, v_bits(scale));
    }
    memcpy(out, halves, blocks * sizeof *halves);

    uint8_t *codes = (uint8_t *)out + blocks * sizeof *halves;
    for (size_t i = 0; i < count; i += WORD) {
        const vf scale = v_set(scales[i / WORD]);
        ACROSS_WORD(v) {
            const vf value = v_load(x + i + v);
            const vi code = int8_code(value, scale);
            vi_store_bytes(codes + i + v, code);
            if (left)
                v_store(left + i + v, canonical(value - int8_value(code, scale)));
        }
    }
}

/* `left` may be null, or `x` itself. */
LOOP void pack(enum sparse_values values, const float *x, size_t count, void *out, float *left) {
    if (values == SPARSE_INT8)
        pack_int8(x, count, out, left);
    else
        WITH_DTYPE((enum dtype)values, pack_floats, x, count, out, left);
}

LOOP void unpack_int8(const void *in, size_t count, float *x) {
    const uint8_t *codes = (const uint8_t *)in + scales_size(SPARSE_INT8, (unsigned)count);
    for (size_t i = 0; i < count; i += WORD) {
        fetch_ahead(codes, i, 1);
        const vf scale = v_from_bits(vi_set((uint32_t)((const uint16_t *)in)[i / WORD] << 16));
        ACROSS_WORD(v) {
            v_store(x + i + v, canonical(int8_value(vi_load_bytes(codes + i + v), scale)));
        }
    }
}
