/* Which blocks of each accumulator the rows of a window have touched, so that the passes of
 * gradient accumulation need not sweep the table. The main thread only.
 *
 * It only saves time. Where it knows nothing, as in a new runner or after the trainer could write
 * the state, passes read the whole accumulator and give the same bits. The next window's first step
 * rewrites all of that, and then it knows again. */
#pragma once

#include "daemon/runner/work.h"

struct window {
    uint64_t *blocks; /* a bit for each: clear only if it is all ABSENT_GRADIENT */
    uint64_t era;     /* in which that was so */
};

/* Zero it at first. */
struct windows {
    struct window *by_tensor;
    uint32_t count;
    uint64_t era;
};

/* Something other than a step may write the accumulators. */
static inline void windows_forget(struct windows *windows) { windows->era++; }

/* Sets `rows.earlier` of the work's parts, where it is known. */
void windows_recall(const struct windows *windows, struct work *work);

/* Follows a pass that has accumulated the work's gradients. Out of memory, it just learns less. */
void windows_note(struct windows *windows, const struct work *work);
