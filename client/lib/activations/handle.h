/* What a gradd_activations holds. Private to libgradd. Any thread. */
#pragma once

#include <pthread.h>

#include "gpu/gpu.h"

/* One buffer of a job's scratch, given out block by block. */
struct lot {
    struct lot *next;
    gradd_buffer buffer; /* with a reference to its mapping, and an fd of its own */
    uint64_t blocks;
    bool taken[];
};

struct gradd_activations {
    _Atomic size_t references; /* the caller's, and each parcel's */
    enum isa isa;
    pid_t process;
    pthread_mutex_t lock; /* of all that follows */
    struct gpu *gpu;      /* null on the CPU */
    /* One stream for both directions, so a block is never written before it has been read. */
    gpu_stream copies;
    gpu_event ready; /* carries the caller's stream over to `copies` */
    struct lot *lots;
    uint64_t free_blocks;
};

/* Takes the lock, and enters the GPU if there is one. It fails in a forked child. */
gradd_code activations_enter(gradd_activations *activations, gradd_error *error);
/* Returns the GPU's first failure, if any call has failed. */
gradd_code activations_leave(gradd_activations *activations, gradd_error *error);
