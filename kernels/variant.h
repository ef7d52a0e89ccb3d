/* What variant.c yields each time that it is compiled. Private to kernels/. */
#pragma once

#include "kernels/kernels.h"

/* Each function covers elements [begin, end), a multiple of `width` (of SUM_LANES for the vector
 * variants' `sum_squares`). The scalar variant finishes what is left. */
struct variant {
    size_t width;
    void (*const *update)(const struct update *update, size_t begin, size_t end); /* by rule */
    void (*accumulate)(const struct gradient *gradient, float *sum, size_t begin, size_t end);
    void (*sum_squares)(const struct gradient *gradient, float *lanes, size_t begin, size_t end);
};

extern const struct variant variant_scalar, variant_neon, variant_avx2, variant_avx512;
