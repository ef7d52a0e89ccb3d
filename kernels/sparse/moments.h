/* How a chunk's lanes become its moments. For the targets of width 1: scalar and CUDA. */
#pragma once

#include <math.h>

#include "kernels/sparse/sparse.h"
#include "kernels/vec/vec.h"

/* Element i of the `count` in `x` has been summed into lane i % SUM_LANES. */
VEC_INLINE struct sparse_moments moments_of_lanes(const float *sums, const float *squares,
                                                  const float *x, size_t count) {
    struct sparse_moments total = {0, 0};
    for (size_t lane = 0; lane < SUM_LANES; lane++) {
        total.sum += sums[lane];
        total.squares += squares[lane];
    }
    if (isfinite(total.squares))
        return total;
    /* Squares overflow fp32 long before their elements do, but never overflow a double. */
    total.sum = total.squares = 0;
    for (size_t i = 0; i < count; i++) {
        total.sum += x[i];
        total.squares += (double)x[i] * x[i];
    }
    if (!isfinite(total.squares))
        total.sum = total.squares = NAN;
    return total;
}
