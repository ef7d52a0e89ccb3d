/* The sparse manager's passes over resident pieces, with the bits of chunks.h. The main thread
 * only. */
#pragma once

#include "daemon/runner/device.h"

/* Comes before the step is decided. A full GPU is GRADD_RESOURCE_EXHAUSTED, and harms nothing. */
gradd_code sifted_reserve_on_gpu(struct device *device, const struct work *work,
                                 gradd_error *error);

/* Returns when it is done. */
gradd_code sifted_run_on_gpu(struct device *device, const struct work *work, enum pass_kind kind,
                             gradd_error *error);
