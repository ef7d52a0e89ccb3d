/* How a chunk's lanes become its sum of squares. For the targets of width 1: scalar and CUDA. */
#pragma once

#include <math.h>

#include "kernels/elements.h"

/* Squares overflow fp32 long before their elements do, but never overflow a double. */
VEC_INLINE double sum_squares_wide(const struct gradient *gradient, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        const double value = load_gradient(gradient->dtype, gradient, i);
        sum += value * value;
    }
    return sum;
}

/* Overwrites `lanes`. */
VEC_INLINE float fold_lanes(float *lanes) {
    VEC_UNROLL(6)
    for (size_t half = SUM_LANES / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}

/* Overwrites `lanes`, which hold the squares of the gradient's first `count` elements. */
VEC_INLINE double total_of_lanes(float *lanes, const struct gradient *gradient, size_t count) {
    if (isfinite(fold_lanes(lanes)))
        return lanes[0];
    /* No square is negative, so only an element that is NaN makes the sum NaN. */
    return isnan(lanes[0]) ? NAN : sum_squares_wide(gradient, count);
}
