/* The arithmetic between local steps. It runs once in many updates, so it has no variants; it has
 * the same bits everywhere. What kernels.h says of buffers and threads holds here. */
#pragma once

#include <stddef.h>

#include "kernels/dtype.h"

/* Between weights with their `master` bytes, and whole fp32 values. */
void kernel_read_masters(enum dtype dtype, const void *weights, const void *master, float *values,
                         size_t count);
void kernel_write_masters(enum dtype dtype, void *weights, void *master, const float *values,
                          size_t count);

/* SGD with Nesterov momentum, as torch.optim has it, of `anchor` by the gradient `change`. */
void kernel_outer_update(float *anchor, float *velocity, const float *change, float lr,
                         float momentum, size_t count);
