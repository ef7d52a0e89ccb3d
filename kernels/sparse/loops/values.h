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

/* `tame` says that nothing in the word is near overflow, or past it, so nothing needs care. */
VEC_INLINE void pack_floats_word(enum dtype dtype, bool tame, const float *x, size_t i, void *out,
                                 float *left) {
    ACROSS_WORD(v) {
        const vf value = v_load(x + i + v);
        const vf sent = !tame                 ? sent_as(dtype, value)
                        : dtype == DTYPE_BF16 ? round_finite_bf16(value)
                        : dtype == DTYPE_F16  ? v_round_f16(value)
                                              : value;
        if (dtype == DTYPE_BF16)
            vi_store_high((uint16_t *)out + i + v, v_bits(sent));
        else
            store_as(dtype, out, i + v, sent);
        if (left)
            v_store(left + i + v, tame ? (vf)(value - sent) : canonical(value - sent));
    }
}

VEC_INLINE bool pack_floats(enum dtype dtype, struct sparse_chunk chunk, void *out, float *left,
                            struct ahead *ahead) {
    const float *x = chunk.x;
    const size_t pace = pace_of(ahead, chunk.count / WORD, chunk.peaks ? 2 : 3);
    const vi wild = v_bits(v_set(dtype == DTYPE_F16 ? 65504.0F : 0x1p127F));
    bool finite = true;
    for (size_t i = 0; i < chunk.count; i += WORD) {
        fetch(ahead, pace);
        fetch_ahead(out, i, dtype_size(dtype));
        const vi most = peak_of_word(chunk, i / WORD);
        if (vm_bits(vi_greater(most, wild))) {
            finite &= vi_most(most) < MAGNITUDE_INFINITE;
            pack_floats_word(dtype, false, x, i, out, left);
        } else if (left) {
            pack_floats_word(dtype, true, x, i, out, left);
        } else {
            pack_floats_word(dtype, true, x, i, out, NULL);
        }
    }
    return finite;
}

VEC_INLINE void pack_int8_word(bool tame, bool streaming, const float *x, float scale,
                               float inverse, uint8_t *codes, float *left) {
    ACROSS_WORD(v) {
        const vf value = v_load(x + v);
        const vf unclamped = int8_rounded(value, v_set(inverse));
        const vf rounded = tame ? unclamped : int8_clamped(unclamped);
        vi_store_bytes(codes + v, int8_code(rounded));
        const vf rest = int8_left(value, rounded, v_set(scale));
        if (left && streaming)
            v_stream(left + v, rest);
        else if (left)
            v_store(left + v, tame ? rest : canonical(rest));
    }
}

VEC_INLINE bool pack_int8(struct sparse_chunk chunk, void *out, float *left, struct ahead *ahead) {
    const float *x = chunk.x;
    const size_t count = chunk.count, blocks = count / WORD;
    const size_t pace = pace_of(ahead, blocks, chunk.peaks ? 0 : 2);
    const bool streaming = chunk.may_stream && (uintptr_t)left % sizeof(vf) == 0;
    bool finite = true;
    float scales[CHUNK_WORDS] = {0};
    float inverses[CHUNK_WORDS];
    uint16_t halves[CHUNK_WORDS];
    for (size_t b = 0; b < blocks; b++) {
        fetch(ahead, pace);
        const int32_t bits = vi_most(peak_of_word(chunk, b));
        finite &= bits < MAGNITUDE_INFINITE;
        memcpy(&scales[b], &bits, sizeof bits);
    }
    for (size_t b = 0; b < blocks; b += VEC_WIDTH) {
        const vf scale = int8_scale(v_load(scales + b));
        v_store(scales + b, scale);
        v_store(inverses + b, int8_inverse(scale));
        vi_store_high(halves + b, v_bits(scale));
    }
    memcpy(out, halves, blocks * sizeof *halves);

    uint8_t *codes = (uint8_t *)out + blocks * sizeof *halves;
    for (size_t i = 0; i < count; i += WORD) {
        fetch(ahead, 2);
        fetch_ahead(codes, i, 1);
        const float scale = scales[i / WORD], inverse = inverses[i / WORD];
        if (!(scale < INT8_MOST_SCALE))
            pack_int8_word(false, false, x + i, scale, inverse, codes + i, left ? left + i : NULL);
        else if (left && streaming)
            pack_int8_word(true, true, x + i, scale, inverse, codes + i, left + i);
        else if (left)
            pack_int8_word(true, false, x + i, scale, inverse, codes + i, left + i);
        else
            pack_int8_word(true, false, x + i, scale, inverse, codes + i, NULL);
    }
    return finite;
}

/* Returns whether all are finite. `left` may be null, or `x` itself. */
LOOP bool pack(struct sparse_chunk chunk, enum sparse_values values, void *out, float *left) {
    struct ahead ahead = *chunk.ahead;
    const bool finite = values == SPARSE_INT8
                            ? pack_int8(chunk, out, left, &ahead)
                            : WITH_DTYPE((enum dtype)values, pack_floats, chunk, out, left, &ahead);
    *chunk.ahead = ahead;
    return finite;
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
