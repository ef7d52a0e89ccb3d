/* What the kernels, compiled for the host, and the simulated driver agree on. Both C and C++. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { WARP_LANES = 32, MAX_BLOCK_THREADS = 1024 };

struct kernel {
    const char *name;
    size_t argument_size;
    void (*run)(const void *argument); /* as one thread */
};

/* Ends at a null name. */
extern const struct kernel kernels[];

struct launch {
    const struct kernel *kernel;
    unsigned blocks, threads;
};

/* Of the thread that is running. */
extern struct coordinates {
    struct {
        unsigned x;
    } thread, block, block_size, grid_size;
} coordinates;

void block_barrier(void);
/* Waits for the lanes in `mask`, and returns the value that lane `source` has brought. */
uint64_t warp_exchange(uint32_t mask, uint64_t value, unsigned source);
