/* Values in two bits: a sign, and one of two magnitudes that a chunk shares. For the targets of
 * width 1, as top-k leaves few values. Private to kernels/.
 *
 * What top-k keeps lies in two tails with nothing between, so evenly spaced levels would waste two
 * of the four. The least squared error comes from cutting the magnitudes in two and sending each
 * side's mean, and the best cut is found by trying every edge of a histogram. Its sums are
 * integers, so their order does not matter. */
#pragma once

#include "kernels/sparse/numbers.h"

/* A whole chunk's shares add up to at most 2^31. */
enum { LEVEL_BINS = 64, SHARE_WHOLE = 1 << 19 };

struct level_bins {
    uint32_t count[LEVEL_BINS], sum[LEVEL_BINS];
};

struct two_levels {
    float small, large;
};

/* |x| in parts of the chunk's greatest magnitude. */
VEC_INLINE uint32_t share_of(float x, float most) {
    return most > 0 && is_finite(most) ? v_to_int(fabsf(x) / most * (float)SHARE_WHOLE) : 0;
}

VEC_INLINE unsigned bin_of(uint32_t share) {
    return vi_min(share / (SHARE_WHOLE / LEVEL_BINS), LEVEL_BINS - 1);
}

VEC_INLINE float level_of(double sum, double count, float most) {
    return sent_as(DTYPE_BF16, (float)(sum / count / SHARE_WHOLE * most));
}

VEC_INLINE struct two_levels best_levels(const struct level_bins *bins, float most) {
    struct two_levels levels = {v_from_bits(QUIET_NAN), v_from_bits(QUIET_NAN)};
    if (!is_finite(most))
        return levels;
    uint32_t count = 0, sum = 0;
    for (unsigned b = 0; b < LEVEL_BINS; b++) {
        count += bins->count[b];
        sum += bins->sum[b];
    }
    /* The error is the sum of squares, which is fixed, less each side's sum^2 / count. */
    double best = -1;
    uint32_t below = 0, below_sum = 0, cut = 0, cut_sum = 0;
    for (unsigned b = 0; below + bins->count[b] < count; b++) {
        if (!bins->count[b])
            continue;
        below += bins->count[b];
        below_sum += bins->sum[b];
        const double low = below_sum, high = sum - below_sum;
        const double gain = low * low / below + high * high / (count - below);
        if (gain > best) {
            best = gain;
            cut = below;
            cut_sum = below_sum;
        }
    }
    levels.large = level_of(sum - cut_sum, count - cut, most);
    levels.small = cut ? level_of(cut_sum, cut, most) : levels.large;
    return levels;
}

VEC_INLINE unsigned two_bit_code(float x, struct two_levels levels) {
    return (v_bits(x) >> 31) << 1 | (fabsf(x) > 0.5F * levels.small + 0.5F * levels.large);
}

VEC_INLINE float two_bit_value(unsigned code, struct two_levels levels) {
    const float level = code & 1 ? levels.large : levels.small;
    return canonical(v_from_bits(v_bits(level) ^ (code & 2) << 30));
}
