/* The collectives of host memory. Every member makes the same calls in the same order. They read
 * nothing of a step's request. The main thread only. */
#pragma once

#include "daemon/runner/exchange/engine.h"
#include "daemon/runner/exchange/own.h"
#include "daemon/runner/work.h"

/* Zero it, and set the members above the gap. */
struct exchange {
    const struct memory *memory;
    enum isa isa;

    struct roster roster;
    struct routes gradients, weights;
    struct buckets buckets;
    char *staging, *wires;
    uint64_t staging_size, wires_size;
    uint64_t sent_bytes, dense_bytes; /* to other nodes; and what that is without a codec */
    double *sums;                     /* of other members' chunks */
    uint64_t sums_size;
    double sum_squares; /* here, because a failed engine may still be writing to it */
};

/* Comes before the others, and again once `roster` has changed. */
gradd_code exchange_route(struct exchange *exchange, gradd_error *error);

/* Sets "reduced" of these tensors to the members' mean gradient, with the same bits on all that
 * hold it. A member that has none counts as zero. */
gradd_code exchange_gradients(struct exchange *exchange, struct engine *engine,
                              const struct load *load, gradd_error *error);

/* The same for parts that the caller has staged, along any routes. After buckets_know_tensors(),
 * any one thread may call it. */
gradd_code exchange_staged(struct exchange *exchange, struct engine *engine,
                           const struct routes *routes, const struct load *load,
                           gradd_error *error);

/* After an inspection of what each member holds: the sum of all chunks, as one process has it. */
gradd_code exchange_sum_squares(struct exchange *exchange, struct engine *engine,
                                const struct work *work, double *sum, gradd_error *error);

/* Gives each member those weights of these tensors that it does not hold the state of. */
gradd_code exchange_weights(struct exchange *exchange, struct engine *engine,
                            const struct load *load, gradd_error *error);

/* Starts to give every member the first one's weights of a tensor. Finish batch 0 afterwards. */
gradd_code broadcast_tensor(struct engine *engine, const struct memory *memory, uint32_t index,
                            gradd_error *error);

/* Gives every member the first one's weights, of tensors `first` and later. */
gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error);
