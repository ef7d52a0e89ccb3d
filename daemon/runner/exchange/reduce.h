/* The collectives. Every member makes the same calls in the same order. The main thread only. */
#pragma once

#include "daemon/runner/exchange/engine.h"
#include "daemon/runner/work.h"

/* Zero it at first. */
struct reducer {
    char *staging;
    uint64_t bucket_elements;
    uint64_t *starts; /* where each of the work's pieces lies among all that is exchanged */
};

/* Comes before reducer_run() for the same work, so that nothing can be refused half way. */
gradd_code reducer_reserve(struct reducer *reducer, const struct work *work, gradd_error *error);

/* Sets "reduced" of each of the work's tensors to the members' mean gradient, with the same bits on
 * all. A member that has none counts as zero. `unscales` has each member's. */
gradd_code reducer_run(const struct reducer *reducer, struct engine *engine,
                       const struct work *work, enum isa isa, const float *unscales,
                       gradd_error *error);

/* Gives every member the first one's weights, of tensors `first` and later. */
gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error);
