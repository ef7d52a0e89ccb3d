/* Seeded inputs that have the same bits on every architecture. `state` starts as any seed. */
#pragma once

#include <stdint.h>

#include "kernels/dtype.h"

enum mix {
    MIX_ORDINARY, /* below 2 in magnitude, over several binades */
    MIX_TINY,     /* in and just above the subnormal range */
    MIX_WILD,     /* ordinary values among zeros, infinities, NaNs, extremes and arbitrary bits */
    MIX_COUNT,
};

/* A number in [0, bound). */
uint32_t random_below(uint64_t *state, uint32_t bound);

void random_fill(uint64_t *state, enum mix mix, enum dtype dtype, void *array, size_t count);
