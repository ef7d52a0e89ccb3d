/* Payloads that members' GPUs make for each other (coded.c): where they lie, how they travel, and
 * how they are checked. The main thread only.
 *
 * A send must be as long as its receive, so the encoder's reports go first. The payloads follow,
 * each with a checksum of itself and its report, and none is decoded before that has been found
 * right. */
#pragma once

#include "daemon/runner/device.h"
#include "daemon/runner/exchange/reduce.h"

/* A payload for each of these runs, in one bay. */
struct consignment {
    struct runs runs;
    uint32_t bay;
    uint32_t peer; /* that it goes to, or comes from */
};

enum { MOST_BAYS = 2 * MAX_RANKS };

/* Zero it, and set the members above the gap. */
struct depot {
    struct device *device;
    struct engine *engine;
    struct exchange *exchange; /* whose `dense_bytes` it adds to */
    uint32_t bay_count;
    uint64_t elements[MOST_BAYS]; /* that each bay has room for, with the runs' padding */
    uint64_t most_runs;           /* in any consignment */

    char *bays[MOST_BAYS];
    char *scratch; /* of the kernels */
    uint64_t most_chunks;
    struct lossy_coding coding;
    struct consignment listed[MOST_BAYS]; /* first those that it sends */
    uint32_t sent_count, count;
};

/* Makes room on the GPU, and that many bytes more for the caller, at `extra`. */
gradd_code depot_open(struct depot *depot, uint64_t extra_size, void **extra, gradd_error *error);

/* One trade is these calls, in this order. What is encoded is the sum of so many `terms`. */
void depot_begin(struct depot *depot, const struct lossy_coding *coding, uint32_t terms);
/* A run's values start at its `at`. `left`, which may be `values`, gets what is not sent. */
void depot_encode(struct depot *depot, struct consignment what, const float *values, float *left);
/* One that goes to several peers is given for each, in a row. */
void depot_send(struct depot *depot, struct consignment what);
void depot_expect(struct depot *depot, struct consignment what);
gradd_code depot_trade(struct depot *depot, gradd_error *error);
/* One that was received, or encoded here. A run that was not finite arrives as NaN. */
void depot_decode(struct depot *depot, struct consignment what, float *out, bool add);
/* Likewise for values that were never encoded. */
void depot_take_plain(struct depot *depot, const float *values, uint64_t count, float *out,
                      bool add);
/* Fails if one could not be decoded. */
gradd_code depot_end(struct depot *depot, gradd_error *error);
