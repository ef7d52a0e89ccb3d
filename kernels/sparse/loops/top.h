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
LOOP int32_t find_bar(const float *keys, size_t count, int32_t low, size_t k, size_t enough,
                      struct ahead *ahead) {
    vi most = vi_set(0);
    for (size_t i = 0; i < count; i += VEC_WIDTH)
        most = vi_max(most, v_bits(v_load(keys + i)));
    int32_t high = vi_most(most);
    /* The answer is mostly within a factor of 16 of the greatest, which saves four halvings. */
    int32_t bar = high - low > 1 << 26 ? high - (1 << 25) : high - (high - low) / 2;
    while (low < high) {
        fetch_some(ahead, 2);
        const size_t reaching = count_reaching(keys, count, bar);
        if (reaching >= k && reaching <= enough)
            return bar;
        low = reaching > k ? bar : low;
        high = reaching > k ? high : bar - 1;
        bar = high - (high - low) / 2;
    }
    return low;
}

VEC_INLINE void find_peaks(struct sparse_chunk chunk, struct peaks *peaks) {
    struct ahead ahead = *chunk.ahead;
    const size_t pace = pace_of(&ahead, chunk.count / WORD, 1);
    for (size_t w = 0; w < chunk.count / WORD; w++) {
        fetch(&ahead, pace);
        v_store(peaks->at + w * VEC_WIDTH, v_from_bits(most_of_word(chunk.x + w * WORD)));
    }
    *chunk.ahead = ahead;
}

/* A magnitude that at least `k` elements reach. The peaks are groups' maxima already, so they stand
 * in for the elements if there are enough of them. */
VEC_INLINE int32_t first_bar(struct sparse_chunk chunk, size_t k, struct floats *maxima) {
    const size_t peaks = chunk.count / WORD * VEC_WIDTH / WORD * WORD;
    const size_t count = 2 * k <= peaks ? peaks : chunk.count;
    const float *x = 2 * k <= peaks ? chunk.peaks->at : chunk.x;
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
    fetch_some(chunk.ahead, BURST_LINES);
    return find_bar(maxima->at, groups, 0, k, k + k / 8, chunk.ahead);
}

/* Padding is last, so it is never taken. */
VEC_INLINE void fill_with_first_zeros(size_t k, struct sparse_mask *mask) {
    for (uint64_t *word = mask->words; mask->kept < k; word++)
        for (; ~*word && mask->kept < k; mask->kept++)
            *word |= *word + 1;
}

VEC_INLINE void drop(struct sparse_mask *mask, unsigned position) {
    mask->words[position / WORD] &= ~(UINT64_C(1) << position % WORD);
    mask->kept--;
}

LOOP void top(struct sparse_chunk chunk, size_t k, struct sparse_mask *mask) {
    struct floats keys;
    struct peaks peaks;
    if (!chunk.peaks) {
        find_peaks(chunk, &peaks);
        chunk.peaks = &peaks;
    }
    const int32_t low = first_bar(chunk, k, &keys);
    above(chunk, low ? low - 1 : 0, mask);
    if (mask->kept <= k) {
        fill_with_first_zeros(k, mask);
        return;
    }

    const size_t candidates = mask->kept;
    struct positions positions;
    list(mask->words, chunk.count, &positions, chunk.ahead);
    for (size_t i = 0; i < candidates; i++)
        keys.at[i] = fabsf(chunk.x[positions.at[i]]);
    pad_with_zeros(&keys, candidates);
    fetch_some(chunk.ahead, BURST_LINES);
    const int32_t bar = find_bar(keys.at, whole_words(candidates), low, k, k, chunk.ahead);

    for (size_t i = 0; i < candidates; i += WORD) {
        const uint64_t real =
            candidates - i < WORD ? (UINT64_C(1) << (candidates - i)) - 1 : UINT64_MAX;
        for (uint64_t lost = real & ~greater_in_word(false, keys.at + i, bar - 1); lost;
             lost &= lost - 1)
            drop(mask, positions.at[i + (size_t)__builtin_ctzll(lost)]);
    }
    for (size_t i = candidates; mask->kept > k && i-- > 0;)
        if (vi_most(v_bits(v_set(keys.at[i]))) == bar)
            drop(mask, positions.at[i]);
}
