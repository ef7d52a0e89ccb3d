/* A pass over the resident pieces of gradients that came as rows. The host sums the rows, and the
 * dense step's kernels get each stretch as a piece of its own. The main thread only. */
#pragma once

#include "daemon/runner/device.h"
#include "daemon/runner/rows/walk.h"

/* Comes before the step is decided. A full GPU is GRADD_RESOURCE_EXHAUSTED, and harms nothing. */
gradd_code rows_reserve_on_gpu(struct device *device, const struct work *work, gradd_error *error);

/* Returns when it is done. gpu_check() reports a failure. */
void rows_run_on_gpu(struct device *device, const struct work *work, enum isa isa,
                     enum pass_kind kind);
