/* Newton-Schulz on the runner's workers, in fp32. Called by its main thread. */
#pragma once

#include "common/matrices.h"
#include "daemon/runner/workers.h"
#include "kernels/muon.h"

/* `scratch` is laid out by matrix_layout_on_cpu(), and starts with the matrix. Returns where in it
 * the result is. At most `callers` workers take part, and the bits do not depend on how many. */
float *orthogonalise_on_cpu(struct workers *workers, unsigned callers, char *scratch,
                            struct matrix_shape shape, double sum_squares,
                            struct newton_schulz iteration);
