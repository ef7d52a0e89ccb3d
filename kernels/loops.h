/* What variant.c and small_state.c have in common. Private to them. */
#pragma once

#include "kernels/elements.h"
#include "kernels/journal.h"
#include "kernels/rules/list.h"
#include "kernels/variant.h"

typedef vf rule_body(const struct coefficients *, vf weight, vf gradient, vf *slots);

/* By rule. The build gives it a name for each instruction set. */
extern update_function *const SMALL_UPDATES[];

#define FOR_EACH_SLOT _Pragma("GCC unroll 4") for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)

/* The square root and the division keep a core from looking far enough ahead by itself. */
enum { UPDATE_AHEAD = 256 /* elements */ };

VEC_INLINE void prefetch(const void *array, size_t i, size_t element_size) {
    if (VEC_WIDTH > 1 && element_size)
        __builtin_prefetch((const char *)array + i * element_size);
}
