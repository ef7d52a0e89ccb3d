/* How a job in a GPU's pool takes part in the collectives of host memory: each pair of these goes
 * around one. For any other job they do nothing. The main thread only. */
#pragma once

#include "daemon/runner/exchange/reduce.h"
#include "daemon/runner/transit.h"

/* Around exchange_gradients(). The trainer has brought what is not resident. */
gradd_code staged_fetch(struct device *device, const struct load *load, gradd_error *error);
gradd_code staged_return(struct device *device, const struct load *load, gradd_error *error);

/* Around exchange_weights(): the weights that this member holds the state of, and then the rest.
 * Those that the CPU has `just_updated` may not be in the pool yet. */
gradd_code staged_fetch_weights(struct device *device, const struct load *load, bool just_updated,
                                gradd_error *error);
gradd_code staged_return_weights(struct device *device, const struct load *load,
                                 gradd_error *error);

/* Of these segments: the load's weights whose state this member holds, or else the others. */
gradd_code staged_carry_weights(struct ferry *ferry, const struct load *load, struct range segments,
                                bool held, gradd_error *error);
