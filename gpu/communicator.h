/* NCCL, opened at run time. One thread, which has entered its GPU.
 *
 * Nothing here waits for a peer. A call that starts something may leave it going on in the
 * background, and communicator_poll() must say that it is ready before the communicator, or the
 * stream that it was given, is used again. After any failure, a communicator can only be aborted.
 */
#pragma once

#include "gpu/gpu.h"

/* A build without nccl.h has only communicators_load(), which fails. */
#ifdef GRADD_WITHOUT_NCCL
#define NEEDS_NCCL __attribute__((weak))
#else
#define NEEDS_NCCL
#endif

/* Loads the library at `path`, or the system's if that is empty, unless one is loaded. It fails
 * with GRADD_UNIMPLEMENTED, and the reason. */
gradd_code communicators_load(const char *path, int *version, gradd_error *error);

/* How an all-reduce is carried out: "ring", "tree", or null for NCCL's choice. And the network
 * interface, which NCCL_SOCKET_IFNAME overrides unless `insist` is set. NCCL takes these from the
 * environment, so they hold for the whole process, and come before its first communicator. */
NEEDS_NCCL void communicators_configure(const char *algorithm, const char *interface, bool insist);

struct communicator_id {
    char bytes[128];
};

typedef struct ncclComm *communicator;

/* Rank 0 of a communicator makes its id, and listens from then on. */
NEEDS_NCCL gradd_code communicator_make_id(struct communicator_id *out, gradd_error *error);
/* It may set `out` even if it fails. */
NEEDS_NCCL gradd_code communicator_open(const struct communicator_id *id, uint32_t rank,
                                        uint32_t count, communicator *out, gradd_error *error);
NEEDS_NCCL gradd_code communicator_poll(communicator own, bool *ready, gradd_error *error);
/* Ends its work on the GPU, and frees it. That waits for all other work there, so no other
 * communicator may have any. Accepts null. */
NEEDS_NCCL void communicator_abort(communicator own);

enum collective_kind { COLLECTIVE_ALL_REDUCE, COLLECTIVE_REDUCE, COLLECTIVE_BROADCAST };

/* All are in place. The first two sum fp32, and the last two have a root. */
struct collective {
    enum collective_kind kind;
    void *data;
    uint64_t size;
    uint32_t root;
};

NEEDS_NCCL gradd_code communicator_queue(communicator own, struct collective collective,
                                         gpu_stream stream, gradd_error *error);

/* Those between two ranks meet in their order, and a send is exactly as large as its receive. */
struct transfer {
    bool sends;
    uint32_t peer;
    void *data;
    uint64_t size;
};

/* All at once, so that none waits for another. */
NEEDS_NCCL gradd_code communicator_swap(communicator own, const struct transfer *transfers,
                                        uint64_t count, gpu_stream stream, gradd_error *error);
