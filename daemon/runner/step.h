/* The step: inspect, decide, then accumulate or update. Called by the runner's main thread. */
#pragma once

#include "daemon/runner/memory.h"
#include "kernels/kernels.h"

/* Scratch that nothing depends on between steps. Zero it, and set the first three members. */
struct stepper {
    struct memory *memory;
    struct workers *workers;
    enum isa isa;

    struct part *parts; /* the tensors in this step */
    uint32_t part_count;
    uint64_t chunk_count;
    double *chunk_sums;
    float unscale;
};

/* Makes room for the job's first `tensor_count` tensors, so that no step allocates. */
gradd_code stepper_reserve(struct stepper *stepper, uint32_t tensor_count, gradd_error *error);

/* Carries out the control file's request, and leaves the decision and the progress there. If it
 * fails, nothing has changed. */
gradd_code stepper_step(struct stepper *stepper, gradd_error *error);
