/* What a gradd_payload_coder holds, and the work that calls.c hands to a device once it has checked
 * a request. Private to libgradd. Any thread. */
#pragma once

#include <pthread.h>

#include "gpu/gpu.h"
#include "kernels/sparse/codec.h"

struct gradd_payload_coder {
    const struct payload_device *device;
    enum isa isa;
    /* The rest is a GPU's. */
    pid_t process;
    pthread_mutex_t lock;
    struct gpu *gpu;
    struct gpu_table report; /* from the kernels to the host */
    struct gpu_block scratch;
};

/* Where a call runs. */
struct payload_call {
    gradd_payload_coder *coder;
    uint32_t threads;
    void *stream;
};

/* What a device found or wrote. */
struct payload_outcome {
    struct sparse_header header;
    uint64_t kept;
    bool non_finite;     /* encoding was refused */
    const char *problem; /* reading was */
};

/* With a null `values`, the payload is only checked. */
struct payload_target {
    void *values;
    uint64_t elements;
    enum dtype dtype;
    bool add;
};

/* These fail only for want of memory, or with the GPU. */
struct payload_device {
    /* `out` has room for sparse_bound(). The device finds `flags` itself. */
    gradd_code (*encode)(struct payload_call call, struct sparse_encoding encoding, uint8_t *out,
                         struct payload_outcome *outcome, gradd_error *error);
    /* Leaves the target alone if there is a problem, or if it has another number of elements. */
    gradd_code (*decode)(struct payload_call call, const uint8_t *payload, uint64_t size,
                         struct payload_target target, struct payload_outcome *outcome,
                         gradd_error *error);
};

extern const struct payload_device payloads_on_cpu, payloads_on_gpu;

/* Gives back what a coder has on its GPU. */
void payloads_leave_gpu(gradd_payload_coder *coder);
