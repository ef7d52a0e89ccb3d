#include "kernels/outer.h"

#include "kernels/elements.h"

void kernel_read_masters(enum dtype dtype, const void *weights, const void *master, float *values,
                         size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = load_master(dtype, weights, master, i);
}

void kernel_write_masters(enum dtype dtype, void *weights, void *master, const float *values,
                          size_t count) {
    for (size_t i = 0; i < count; i++)
        store_master(dtype, weights, master, i, canonical(values[i]));
}

void kernel_outer_update(float *anchor, float *velocity, const float *change, float lr,
                         float momentum, size_t count) {
    for (size_t i = 0; i < count; i++) {
        velocity[i] = momentum * velocity[i] + change[i];
        anchor[i] -= lr * (change[i] + momentum * velocity[i]);
    }
}
