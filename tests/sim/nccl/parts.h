/* A stand-in for libnccl.so.2, on the simulated driver. One thread at a time.
 *
 * Like that driver, it refuses what the documentation forbids, and takes the least convenient
 * course that it allows:
 * - It has only non-blocking communicators. Making one, and every second collective, returns
 *   ncclInProgress, and gets nowhere until ncclCommGetAsyncError is called. Until that says
 *   ncclSuccess, the collective is not on its stream, and any other use is an error.
 * - A collective runs in its stream's order, as late as it can, and only once every rank's does. If
 *   a rank has died or aborted, the others wait for ever, and are not told.
 * - An aborted collective leaves NaN. Ranks whose calls differ abort the process.
 * - Sends and receives go the same way, a group at a time. A send ends only once it has been
 *   received, so two ranks that both send first, outside a group, wait for ever.
 * - Aborting a communicator while another has work on its GPU would hang, and aborts the process.
 * - Two ranks on one GPU are refused.
 * - A sum's order follows NCCL_ALGO and, in a ring, the element's place.
 *
 * GRADD_SIM_NCCL_VERSION is what ncclGetVersion reports, such as 22105.
 * GRADD_SIM_FAIL and fail.PID (sim.h) take its calls too, with an ncclResult_t. For a collective, 7
 * makes it never end. For ncclCommGetAsyncError, the error is the communicator's from then on.
 *
 * The file `collectives` in GRADD_SIM_DIR gets a line "PID CALL BYTES RANKS ALGORITHM INTERFACE"
 * for each. Ranks meet through files in rank 0's directory. It cannot show NCCL's transports, or
 * the memory that they take. */
#pragma once

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include "common/util.h"
#include "tests/sim/guests.h"

enum call { CALL_INIT, CALL_ALL_REDUCE, CALL_REDUCE, CALL_BROADCAST };

/* What must be alike on every rank. */
struct terms {
    uint64_t size; /* of each rank's bytes */
    int call, root, ranks, tree;
};

/* One rank's part in a call. */
struct round {
    struct ncclComm *comm;
    uint64_t number;
    struct terms terms;
    bool posted, stuck;
    /* Of a collective that is not on its stream yet. */
    const void *from;
    void *to;
    cudaStream_t stream;
};

/* It is never freed, so that a stale handle shows. */
struct ncclComm {
    ncclUniqueId id;
    int rank, ranks;
    bool tree, aborted;
    CUuuid device;
    ncclResult_t state;
    uint64_t rounds;
    struct round *pending; /* while the state is ncclInProgress, unless there are `messages` */
    struct message *messages;
    uint64_t groups;
    uint64_t (*transfers)[2]; /* by peer: the receives and the sends so far */
    unsigned on_stream;       /* collectives and messages that have not ended */
    unsigned polls;           /* since that */
    struct ncclComm *next;
};

_Noreturn void die(const char *reason);
/* For ncclGetLastError. */
ncclResult_t refuse(ncclResult_t result, const char *reason);

/* ---- rounds.c ---- */

struct round *round_begin(struct ncclComm *comm, enum call call, uint64_t size, int root);
/* Posts this rank's bytes. Returns every rank's, end to end, once all have; the caller frees them.
 */
void *round_meet(struct round *round, const void *own);

/* ---- collectives.c ---- */

/* What any call that moves `size` bytes checks and notes. `stuck` if a test wants it never to end.
 */
ncclResult_t admit(const char *symbol, struct ncclComm *comm, size_t size, bool *stuck);
ncclResult_t collective_launch(struct round *round);

/* ---- transfers.c ---- */

bool group_is_open(void);
/* Puts its `messages` on their stream. */
ncclResult_t transfers_launch(struct ncclComm *comm);
