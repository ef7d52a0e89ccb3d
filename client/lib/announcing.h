/* Telling a replica's runner which gradients backward has finished. Private to libgradd. */
#pragma once

#include "common/announcement.h"

/* A tensor's backward passes: so far for this step, and for the last one that had any. */
struct passes {
    uint64_t step;
    uint32_t seen, expected;
};

/* Zero it at first, and free `passes`. */
struct announcer {
    struct passes *passes;
    uint32_t tensor_count;
    struct announcement next;
    uint32_t next_count;
    uint64_t next_bytes;
};
