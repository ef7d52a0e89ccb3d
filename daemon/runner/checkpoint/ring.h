/* The bounded buffer between a job's memory and the disk. Any number of threads capture an image's
 * blocks into it, and one, the writer, takes them out in order. All waiting for that thread is
 * here.
 */
#pragma once

#include "daemon/runner/checkpoint/image.h"

struct ring {
    pthread_mutex_t lock;
    pthread_cond_t filled, emptied;
    char *memory; /* kept from one checkpoint to the next, so that its pages are taken once */
    bool *full;   /* by slot */
    uint64_t slots;

    const struct image *image;
    struct job_control *control;
    uint64_t claimed, captured, written; /* blocks, each from the first without a gap */
    unsigned copying;
    uint64_t signs;      /* of the writer's life */
    bool open;           /* the writer has not ended */
    gradd_error failure; /* the first; from then on nothing is captured or taken */
};

#define RING_INITIALIZER                                                                           \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER, .filled = PTHREAD_COND_INITIALIZER,                     \
        .emptied = PTHREAD_COND_INITIALIZER                                                        \
    }

/* While no other thread uses it. */
gradd_code ring_open(struct ring *ring, const struct image *image, struct job_control *control,
                     gradd_error *error);
bool ring_is_open(struct ring *ring);
/* Gives the memory back, unless it is open. */
bool ring_shrink(struct ring *ring);

/* Keeps the first failure, and returns it. With null, only returns it. */
gradd_code ring_fail(struct ring *ring, const gradd_error *failure, gradd_error *first);

/* Captures until the blocks before `end` have been, or until a failure; after either, nobody reads
 * their sources any more. A thread that holds the job up is `urgent`: it keeps the heartbeat going,
 * and makes a failure of a writer that is stuck. */
void ring_capture(struct ring *ring, uint64_t end, bool urgent);

/* Waits, urgently, for the writer to end. False if it is stuck. */
bool ring_await_close(struct ring *ring);

/* ---- The writer's ---- */

/* Waits for the next block, and returns it with as many as follow it in memory, up to `end`. Null
 * after a failure. */
const char *ring_take(struct ring *ring, uint64_t end, uint64_t *blocks);
/* Frees that many. Even with none, it shows that the writer is not stuck. */
void ring_advance(struct ring *ring, uint64_t blocks);
void ring_close(struct ring *ring);
