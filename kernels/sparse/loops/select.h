/* Reading a source, and finding what passes a threshold. */
#pragma once

#include "kernels/sparse/loops/words.h"

/* A new residual is not read until the next step. Past the caches, its old content is not read
 * either, which saves a quarter of the traffic. */
VEC_INLINE void flush_word(const float *x, float *to, bool streaming) {
    if (streaming) {
        ACROSS_WORD(v) v_stream(to + v, v_load(x + v));
    } else {
        ACROSS_WORD(v) v_store(to + v, v_load(x + v));
    }
}

VEC_INLINE vi keep_corrected(vf value, float *x, vi most) {
    v_store(x, value);
    return vi_max(most, magnitude_of(value));
}

/* `source` and `ahead` are copies, which no store can alias, so they stay in registers. */
VEC_INLINE int32_t correct_as(enum dtype dtype, const struct sparse_source source, size_t count,
                              float *x, struct peaks *peaks, float *flush, struct ahead *shared) {
    struct ahead ahead = *shared;
    const size_t pace = pace_of(&ahead, count / WORD, 0);
    const bool streaming = (uintptr_t)flush % sizeof(vf) == 0;
    /* The same bits, without the tests and products of the general case. */
    const bool plain = VEC_WIDTH > 1 && source.gradient.values && !source.gradient.accumulated;
    vi greatest = vi_set(0);
    for (size_t i = 0; i < count; i += WORD) {
        vi most = vi_set(0);
        fetch(&ahead, pace);
        if (flush)
            flush_word(x + i, flush + i, streaming);
        if (plain && source.residual) {
            ACROSS_WORD(v) {
                const vf gradient =
                    load_as(dtype, source.gradient.values, i + v) * v_set(source.gradient.unscale);
                most = keep_corrected(
                    v_fma(gradient, v_set(source.scale), v_load(source.residual + i + v)),
                    x + i + v, most);
            }
        } else if (plain) {
            ACROSS_WORD(v) {
                const vf gradient =
                    load_as(dtype, source.gradient.values, i + v) * v_set(source.gradient.unscale);
                most = keep_corrected(gradient * v_set(source.scale), x + i + v, most);
            }
        } else {
            for (size_t at = i; at < i + WORD; at += VEC_WIDTH)
                most = keep_corrected(load_corrected(dtype, &source, at), x + at, most);
        }
        v_store(peaks->at + i / WORD * VEC_WIDTH, v_from_bits(most));
        greatest = vi_max(greatest, most);
    }
    *shared = ahead;
    return vi_most(greatest);
}

/* Returns the greatest magnitude. */
LOOP int32_t correct(const struct sparse_source *source, size_t count, float *x,
                     struct peaks *peaks, float *flush, struct ahead *ahead) {
    const int32_t most =
        WITH_DTYPE(source->gradient.dtype, correct_as, *source, count, x, peaks, flush, ahead);
    for (size_t i = 0; most > MAGNITUDE_INFINITE && i < count; i += VEC_WIDTH)
        v_store(x + i, canonical(v_load(x + i)));
    return most;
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
VEC_INLINE uint64_t greater_in_word(bool signs, const float *x, int32_t limit) {
    const uint32_t flip = signs ? 0x80000000 : 0;
    uint64_t word = 0;
    ACROSS_WORD(v) {
        const vf value = v_load(x + v);
        const vi key = signs ? vi_xor(v_bits(value), vi_set(flip)) : magnitude_of(value);
        word |= (uint64_t)vm_bits(vi_greater(key, vi_set((uint32_t)limit ^ flip))) << v;
    }
    return word;
}

/* Looks only at the words that `wanted` has a bit for. */
VEC_INLINE void select_greater(bool signs, struct sparse_chunk chunk, uint64_t wanted,
                               int32_t limit, struct sparse_mask *mask) {
    struct ahead ahead = *chunk.ahead;
    const size_t pace = pace_of(&ahead, ones_in(wanted), 1);
    unsigned kept = 0;
    VEC_UNROLL(16) /* as memset(), GCC would use an instruction that is slow to start */
    for (size_t i = 0; i < sizeof mask->words; i += sizeof(vf))
        memset((char *)mask->words + i, 0, sizeof(vf));
    for (; wanted; wanted &= wanted - 1) {
        const size_t w = (size_t)__builtin_ctzll(wanted);
        fetch(&ahead, pace);
        const uint64_t word = greater_in_word(signs, chunk.x + w * WORD, limit);
        mask->words[w] = word;
        kept += ones_in(word);
    }
    mask->kept = kept;
    *chunk.ahead = ahead;
}

VEC_INLINE uint64_t every_word(size_t count) {
    return count ? UINT64_MAX >> (CHUNK_WORDS - count / WORD) : 0;
}

LOOP void above(struct sparse_chunk chunk, int32_t limit, struct sparse_mask *mask) {
    uint64_t wanted = chunk.peaks ? 0 : every_word(chunk.count);
    for (size_t w = chunk.peaks ? chunk.count / WORD : 0; w-- > 0;) {
        const vm passes = vi_greater(peak_of_word(chunk, w), vi_set((uint32_t)limit));
        wanted = 2 * wanted + (vm_bits(passes) != 0);
    }
    select_greater(false, chunk, wanted, limit, mask);
}

LOOP void nonzero(struct sparse_chunk chunk, struct sparse_mask *mask) {
    select_greater(true, chunk, every_word(chunk.count), 0, mask);
}
