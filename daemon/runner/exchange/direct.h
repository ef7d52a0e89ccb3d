/* The exchange of a job in a GPU's pool, which every member has cut into the same segments. It does
 * not matter which of them are resident on each. The main thread only. */
#pragma once

#include "daemon/runner/exchange/reduce.h"
#include "daemon/runner/transit.h"

/* exchange_gradients(), through an engine of device memory. Each member holds all of the state. */
gradd_code direct_exchange(struct device *device, struct engine *engine, const struct load *load,
                           gradd_error *error);
