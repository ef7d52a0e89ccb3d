/* A pass over the step's pieces on the GPU: one launch, however many there are. Called by the
 * runner's main thread, for a job whose GPU is open. */
#pragma once

#include "daemon/runner/cpu_pass.h"
#include "daemon/runner/device.h"

/* Makes room for every tensor in the job's cuts, so that no step allocates. */
gradd_code gpu_pass_reserve(struct device *device, gradd_error *error);

/* Sends the step's pieces to the GPU, which need not wait for the trainer. */
void gpu_pass_load(struct device *device, const struct work *work);

/* The pass runs between these two. The second adds its time to the job's report. */
void gpu_pass_start(struct device *device, const struct work *work, enum pass_kind kind);
gradd_code gpu_pass_finish(struct device *device, const struct work *work, enum pass_kind kind,
                           gradd_error *error);

/* After an update: residuals_commit() for the resident segments. Adds their squares to `sum`. */
gradd_code gpu_pass_keep_residuals(struct device *device, double *sum, gradd_error *error);
