/* The exchange of a job in a GPU's pool, which every member has cut into the same segments. It does
 * not matter which of them are resident on each. Either every member holds all of the state, or no
 * two hold the same part. The main thread only. */
#pragma once

#include "daemon/runner/exchange/reduce.h"
#include "daemon/runner/transit.h"

/* Of `exchange`, these use the roster and the buckets, and add to the counts of bytes. */
struct direct {
    struct device *device;
    struct engine *engine; /* of device memory */
    struct exchange *exchange;
    const struct load *load;
};

/* As exchange_gradients(). Its prints are those of transit_print_gradients(), plus `device->moves`.
 */
gradd_code direct_gradients(struct direct direct, gradd_error *error);

/* Takes as long as that would, but exchanges zeros and changes nothing. */
gradd_code direct_trial(struct direct direct, gradd_error *error);

/* As exchange_weights(), right after an update. */
gradd_code direct_weights(struct direct direct, gradd_error *error);
