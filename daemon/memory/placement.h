/* How many of a job's segments have their state on its GPU. Pure functions.
 *
 * The resident segments are always the first ones. Backward reaches those last, so the others'
 * gradients have the most time to cross to the host. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What all segments before one take together: where they are resident, and where they are not. */
struct costs {
    uint64_t device, host;
    uint64_t elements;
};

/* Bytes are those that the job's segments may take in all, with what they hold now. */
struct placement_inputs {
    const struct costs *before; /* count + 1 of them */
    uint32_t count;
    uint32_t resident; /* now */
    uint32_t wanted;   /* if memory were no object */
    bool may_offload;
    int64_t host_room, device_room;
    int64_t comfortable_room; /* on the device, below offload_threshold */
    int64_t margin;           /* left over after growing, so that state does not go to and fro */
};

struct placement_goal {
    uint32_t resident;
    uint32_t needed; /* the fewest that leave the rest room on the host */
    bool fits;       /* whether `needed` has room on the device */
};

struct placement_goal placement_choose(const struct placement_inputs *inputs);

/* The number of segments that comes nearest to this share of the elements. */
uint32_t placement_for_share(const struct costs *before, uint32_t count, double share);
