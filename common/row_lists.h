/* The part of a job's memory (job_memory.h) that says where its sparse gradients are. gradd.proto
 * describes them under Rows. */
#pragma once

#include "common/regions.h"

/* Bytes of the runner's own that each row takes while it is sorted. */
enum { ROW_BOOKKEEPING = 32 };

/* Where the trainer puts all of a step's lists. It is in the state region, so that they outlive a
 * runner. */
struct row_room {
    struct span span;
    uint64_t rows; /* the most that they may have together */
};

/* As the trainer gave it: the runner checks it. */
struct row_list {
    struct span bytes; /* of the room */
    uint64_t count, dimensions;
};
