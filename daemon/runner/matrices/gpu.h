/* The update of pooled matrices, through cuBLAS. The part of one whose state is not resident passes
 * through the host's scratch, so a matrix gets the same products wherever its state is. Called by
 * the runner's main thread. */
#pragma once

#include "daemon/runner/matrices/matrices.h"

/* Makes room for the matrices in `memory->cuts`, and tries the products of this new extent's. */
gradd_code matrices_reserve_on_gpu(struct device *device, uint32_t extent, gradd_error *error);
void matrices_leave_gpu(struct device *device);

/* One step's matrices, which take turns in the scratch. */
struct gpu_turns {
    struct device *device;
    struct cpu_pass *cpu;
    float *host_scratch;
    uint32_t matrices, pieces; /* so far */
};

/* The first may only queue its work. */
gradd_code matrix_update_on_gpu(struct gpu_turns *turns, const struct matrix *matrix,
                                gradd_error *error);
gradd_code matrices_finish_on_gpu(struct gpu_turns *turns, gradd_error *error);
