/* How a GPU job's trainer and runner keep pace within a step: the start of its state region.
 *
 * Neither ever makes its GPU wait for the other, as a shared CUDA event would: that wait cannot be
 * cancelled, and is undefined once the other process has died. Each watches its own events and says
 * here what has happened.
 *
 * The trainer zeroes a step's part before each one. Neither side takes an address or a size from
 * it. */
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>

#include "common/bounds.h"
#include "common/util.h"

struct signals {
    /* From the trainer. 0 while its GPU is still at work on weights or gradients. Then 1 + the
     * number of segments whose weights and gradients are where they will be updated. */
    _Atomic uint32_t delivered;
    /* From the runner, and it stays: it has a use for announcements of the GPU's gradients. */
    _Atomic uint32_t listening;
    /* From the runner: the segment's new weights are in host memory. */
    _Alignas(64) _Atomic uint8_t updated[MAX_SEGMENTS];
};

static inline void signals_deliver(struct signals *signals, uint32_t segments) {
    atomic_store(&signals->delivered, 1 + segments);
    syscall(SYS_futex, &signals->delivered, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Whether that many segments have been delivered; if not, waits for news, but not for long. */
static inline bool signals_await(struct signals *signals, uint32_t segments) {
    const uint32_t delivered = atomic_load(&signals->delivered);
    if (delivered > segments)
        return true;
    const struct timespec patience = {.tv_nsec = 50000000};
    syscall(SYS_futex, &signals->delivered, FUTEX_WAIT, delivered, &patience, NULL, 0);
    return atomic_load(&signals->delivered) > segments;
}
