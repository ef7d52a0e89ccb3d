/* The collectives of host memory. Every member makes the same calls in the same order. They read
 * nothing of a step's request. The main thread only. */
#pragma once

#include "daemon/runner/exchange/buckets.h"
#include "daemon/runner/exchange/engine.h"
#include "daemon/runner/work.h"

/* Zero it, and set the members above the gap. */
struct exchange {
    const struct memory *memory;
    enum isa isa;

    struct roster roster;
    struct routes gradients, weights;
    struct buckets buckets;
    char *staging;
    uint64_t staging_size;
    double *sums; /* of other members' chunks */
    uint64_t sums_size;
    double sum_squares; /* here, because a failed engine may still be writing to it */
};

struct load {
    const struct load_part *parts; /* the same tensors, in the same order, on every member */
    uint32_t count;
    const float *unscales; /* by member */
    /* If set, this member's gradients may change meanwhile. Each byte is then read once, and what
     * was read is added to its tensor's print here, to be compared with gradient_print(). */
    uint64_t *prints;
};

/* Comes before the others, and again once `roster` has changed. */
gradd_code exchange_route(struct exchange *exchange, gradd_error *error);

/* Sets "reduced" of these tensors to the members' mean gradient, with the same bits on all that
 * hold it. A member that has none counts as zero. */
gradd_code exchange_gradients(struct exchange *exchange, struct engine *engine,
                              const struct load *load, gradd_error *error);

uint64_t gradient_print(const struct memory *memory, const struct load_part *part);

/* After an inspection of what each member holds: the sum of all chunks, as one process has it. */
gradd_code exchange_sum_squares(struct exchange *exchange, struct engine *engine,
                                const struct work *work, double *sum, gradd_error *error);

/* Gives each member those weights of these tensors that it does not hold the state of. */
gradd_code exchange_weights(struct exchange *exchange, struct engine *engine,
                            const struct load *load, gradd_error *error);

/* Gives every member the first one's weights, of tensors `first` and later. */
gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error);
