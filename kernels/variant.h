/* What variant.c yields each time that it is compiled. Private to kernels/. */
#pragma once

#include "kernels/kernels.h"

typedef void update_function(const struct update *update, size_t begin, size_t end,
                             struct bookmark bookmark);

/* Each function covers elements [begin, end), a multiple of `width` (of SUM_LANES for the vector
 * variants' `sum_squares`, and of STATE_BLOCK for their `update_small`). The scalar variant
 * finishes what is left. */
struct variant {
    size_t width;
    update_function *const *update, *const *update_small; /* by rule */
    void (*accumulate)(const struct gradient *gradient, float *sum, size_t begin, size_t end,
                       struct bookmark bookmark);
    void (*sum_squares)(const struct gradient *gradient, float *lanes, size_t begin, size_t end);
};

extern const struct variant variant_scalar, variant_neon, variant_avx2, variant_avx512;
