/* The k greatest magnitudes of a chunk, without sorting.
 *
 * The chunk is folded into a few groups' maxima. At least k elements reach the k-th greatest of
 * those, and seldom many more, so one comparison leaves a short list of candidates. Both k-th
 * greatest are found by halving a range of magnitudes and counting. */
#pragma once

#include "kernels/sparse/loops/move.h"
#include "kernels/sparse/loops/select.h"

/* `keys` are magnitudes, held as floats. */
VEC_INLINE size_t count_reaching(const float *keys, size_t count, int32_t bar) {
    size_t reaching = 0;
    for (size_t i = 0; i < count; i += WORD) {
        ACROSS_WORD(v) {
            reaching +=
                ones_in(vm_bits(vi_greater(v_bits(v_load(keys + i + v)), vi_set(bar - 1U))));
        }
    }
    return reaching;
}

/* A magnitude that from `k` to `enough` keys reach or, if ties allow none, the k-th greatest. At
 * least `k` keys must reach `low`. */
LOOP int32_t find_bar(const float *keys, size_t count, int32_t low, size_t k, size_t enough) {
    vi most = vi_set(0);
    for (size_t i = 0; i < count; i += VEC_WIDTH)
        most = vi_max(most, v_bits(v_load(keys + i)));
    int32_t high = vi_most(most);
    /* The answer is mostly within a factor of 16 of the greatest, which saves four halvings. */
    int32_t bar = high - low > 1 << 26 ? high - (1 << 25) : high - (high - low) / 2;
    while (low < high) {
        const size_t reaching = count_reaching(keys, count, bar);
        if (reaching >= k && reaching <= enough)
            return bar;
        low = reaching > k ? bar : low;
        high = reaching > k ? high : bar - 1;
        bar = high - (high - low) / 2;
    }
    return low;
}

/* A magnitude that at least `k` elements reach. */
VEC_INLINE int32_t first_bar(const float *x, size_t count, size_t k, struct floats *maxima) {
    const size_t groups = whole_words(2 * k) < count ? whole_words(2 * k) : count;
    for (size_t group = 0; group < groups; group += WORD) {
        vi most[WORD / VEC_WIDTH];
        ACROSS_WORD(v) most[v / VEC_WIDTH] = vi_set(0);
        for (size_t i = group; i < count; i += groups) {
            ACROSS_WORD(v) {
                most[v / VEC_WIDTH] = vi_max(most[v / VEC_WIDTH], magnitude_of(v_load(x + i + v)));
            }
        }
        ACROSS_WORD(v) v_store(maxima->at + group + v, v_from_bits(most[v / VEC_WIDTH]));
    }
    return find_bar(maxima->at, groups, 0, k, k + k / 8);
}

/* Padding is last, so it is never taken. */
VEC_INLINE void fill_with_first_zeros(size_t k, struct sparse_mask *mask) {
    for (uint64_t *word = mask->words; mask->kept < k; word++)
        for (; ~*word && mask->kept < k; mask->kept++)
            *word |= *word + 1;
}

LOOP void top(const float *x, size_t count, size_t k, struct sparse_mask *mask) {
    struct floats keys;
    const int32_t low = first_bar(x, count, k, &keys);
    above(x, count, low ? low - 1 : 0, mask);
    if (mask->kept <= k) {
        fill_with_first_zeros(k, mask);
        return;
    }

    const size_t candidates = mask->kept;
    struct positions positions;
    list(mask->words, count, &positions);
    for (size_t i = 0; i < candidates; i++)
        keys.at[i] = fabsf(x[positions.at[i]]);
    pad_with_zeros(&keys, candidates);
    const int32_t bar = find_bar(keys.at, whole_words(candidates), low, k, k);

    size_t spare_ties = count_reaching(keys.at, whole_words(candidates), bar) - k;
    for (size_t i = candidates; i-- > 0;) {
        int32_t key;
        memcpy(&key, &keys.at[i], sizeof key);
        const bool spare = (key == bar) & (spare_ties > 0);
        spare_ties -= spare;
        const unsigned at = positions.at[i];
        mask->words[at / WORD] ^= (uint64_t)((key < bar) | spare) << at % WORD;
    }
    mask->kept = (uint32_t)k;
}
