/* The second half of Muon's update: each matrix's direction is orthogonalised, and its weights move
 * against the result. Called by the runner's main thread.
 *
 * The direction follows from the frozen gradient and the new momentum, which PASS_UPDATE has stored
 * and nothing here changes. So the scratch is private, and a new runner works it all out again. */
#pragma once

#include "common/matrices.h"
#include "daemon/runner/cpu_pass.h"
#include "daemon/runner/device.h"

/* Zero it, and set the members above the gap. */
struct matrices {
    struct cpu_pass *cpu;
    struct device *device;

    char *scratch;
    uint64_t scratch_size;
    unsigned callers; /* of BLAS at once */
};

/* One of them, and its pieces of the step. Those on the GPU are the earlier elements. */
struct matrix {
    const struct tensor_label *label;
    const struct hypers *hypers;
    struct pieces on_gpu, on_cpu;
};

/* Makes the host's scratch fit the tensors in `memory->cuts`, so that no step allocates. */
gradd_code matrices_reserve(struct matrices *matrices, gradd_error *error);

/* After PASS_UPDATE. It may be repeated, like that pass. */
gradd_code matrices_update(struct matrices *matrices, gradd_error *error);
