/* Moving elements by a mask. */
#pragma once

#include "kernels/sparse/loops/words.h"

LOOP void split(const float *x, const uint64_t *words, size_t count, float *kept, float *left) {
    for (size_t i = 0; i < count; i += WORD) {
        const uint64_t word = words[i / WORD];
        ACROSS_WORD(v) {
            const vm mask = vm_from_bits(lanes_at(word, v));
            const vf value = v_load(x + i + v);
            if (kept)
                v_store(kept + i + v, v_select(mask, value, v_set(0)));
            if (left)
                v_store(left + i + v, v_select(mask, v_set(0), value));
        }
    }
}

/* It may stop once it has more than `enough`. */
LOOP unsigned count_runs(const uint64_t *words, unsigned enough) {
    enum { AT_ONCE = 16 };
    unsigned runs = 0;
    for (size_t first = 0; first < CHUNK_WORDS && runs <= enough; first += AT_ONCE) {
        VEC_UNROLL(AT_ONCE)
        for (size_t w = 0; w < AT_ONCE; w++)
            runs += ones_in(edges_of(words, first + w) & words[first + w]);
    }
    return runs;
}

/* A branch for each bit would be mispredicted for most. So empty words are passed over without one,
 * and the others give four positions at a time, whether they have them or not. */
LOOP void list(const uint64_t *words, size_t count, struct positions *out, struct ahead *shared) {
    struct ahead ahead = *shared;
    uint64_t occupied = 0;
    for (size_t w = 0; w < count / WORD; w++)
        occupied |= (uint64_t)(words[w] != 0) << w;
    uint16_t *next = out->at;
    for (; occupied; occupied &= occupied - 1) {
        const unsigned w = (unsigned)__builtin_ctzll(occupied);
        uint64_t word = words[w];
        fetch_some(&ahead, 1);
        uint16_t *at = next;
        next += ones_in(word);
        do {
            VEC_UNROLL(4)
            for (unsigned i = 0; i < 4; i++, word &= word - 1)
                *at++ = (uint16_t)(w * WORD + (unsigned)__builtin_ctzll(word | UINT64_C(1) << 63));
        } while (word);
    }
    *shared = ahead;
}

LOOP void compress(const float *x, const uint64_t *words, size_t count, struct floats *kept) {
    float *next = kept->at;
    for (size_t i = 0; i < count; i += WORD) {
        const uint64_t word = words[i / WORD];
        if (!word)
            continue;
        ACROSS_WORD(v) {
            v_store(next, v_compress(v_load(x + i + v), lanes_at(word, v)));
            next += ones_in(lanes_at(word, v));
        }
    }
}

/* Outside the mask, x gets `others`, or +0 if that is null. */
LOOP void expand(const struct floats *kept, const uint64_t *words, size_t count,
                 const float *others, float *x) {
    const float *next = kept->at;
    for (size_t i = 0; i < count; i += WORD) {
        const uint64_t word = words[i / WORD];
        ACROSS_WORD(v) {
            const unsigned bits = lanes_at(word, v);
            v_store(x + i + v, v_select(vm_from_bits(bits), v_expand(v_load(next), bits),
                                        others ? v_load(others + i + v) : v_set(0)));
            next += ones_in(bits);
        }
    }
}

/* Without `words`, every element. */
LOOP void add(const float *x, const uint64_t *words, size_t count, float *sum) {
    for (size_t i = 0; i < count; i += WORD) {
        const uint64_t word = words ? words[i / WORD] : UINT64_MAX;
        if (!word)
            continue;
        fetch_ahead(sum, i, sizeof *sum);
        ACROSS_WORD(v) {
            const vf old = v_load(sum + i + v);
            const vf new = canonical(old + v_load(x + i + v));
            v_store(sum + i + v, words ? v_select(vm_from_bits(lanes_at(word, v)), new, old) : new);
        }
    }
}
