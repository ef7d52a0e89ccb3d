/* A gradient that came as a list of rows, once it has been checked and put in order.
 *
 * It stands for the dense gradient that has the rows' sums, and ABSENT_GRADIENT everywhere else. So
 * a pass keeps its pieces, claims, journals and chunks' sums, and gives the bits of that dense
 * step. It only leaves out what would not change. */
#pragma once

#include <stdint.h>

struct row {
    uint64_t first; /* its first element in the tensor */
    uint64_t place; /* in the client's list, and so among the values */
};

/* Any thread may read it. */
struct rows {
    const struct row *all; /* the runner's own copy, by `first` and then by `place` */
    uint64_t count;        /* repeats included */
    uint64_t distinct;
    uint64_t width; /* elements */
    const char *values;
    const uint64_t *earlier; /* the accumulator's blocks, as in struct window; null for all */
};
