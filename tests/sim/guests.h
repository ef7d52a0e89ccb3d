/* What the simulated driver offers the stand-ins of other libraries. Any thread. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

/* A kernel that may wait for other processes, and holds up its stream while it does. `advance` gets
 * the host's view of its two buffers, must not call the driver, and is called until it returns
 * true. */
struct guest_kernel {
    bool (*advance)(void *context, void *to, const void *from);
    void *context;
};

CUresult gradd_sim_queue(CUstream stream, struct guest_kernel kernel, CUdeviceptr to,
                         CUdeviceptr from, uint64_t size);

/* The host's view of one more buffer for such a kernel to read. */
CUresult gradd_sim_view(CUdeviceptr address, uint64_t size, void **out);

CUresult gradd_sim_current_device(CUuuid *out);

/* The error that a test has ordered for this call (sim.h), or 0. */
int gradd_sim_ordered_failure(const char *symbol);

#pragma GCC visibility pop
