/* Reading a memory-mapped job's weights and gradients ahead of a pass, page_size at a time. */
#pragma once

#include "daemon/runner/memory.h"

/* Zero it before each pass. */
struct read_ahead {
    _Atomic uint64_t asked_until[REGION_STATE];
};

/* Any thread: says that a worker is about to use these bytes of a tensor's weights or gradient. */
void read_ahead(struct read_ahead *ahead, const struct memory *memory,
                const struct tensor_record *tensor, enum buffer buffer, struct span bytes);
