/* A runner's view of its job's memory. The main thread changes it; workers may look buffers up. */
#pragma once

#include "daemon/runner/workers.h"

struct memory {
    struct job_control *control;
    const struct rule *rule;
    void *extents[MAX_EXTENTS][REGION_COUNT];
};

/* Maps the control file and checks its version. */
gradd_code memory_open(struct memory *memory, gradd_error *error);

/* Maps a newly declared extent, takes its pages now rather than in the middle of a step, and gives
 * its state the rule's initial value. */
gradd_code memory_add_extent(struct memory *memory, uint32_t index, struct workers *workers,
                             gradd_error *error);

/* The only way to a buffer's bytes: the address of one element, or null if it is not in use. */
static inline void *memory_at(const struct memory *memory, const struct tensor_record *tensor,
                              enum buffer buffer, uint64_t element) {
    if (!buffer_in(tensor->in_use, buffer))
        return NULL;
    return (char *)memory->extents[tensor->extent][buffer_region(buffer)] + tensor->offset[buffer] +
           element * buffer_element_size(tensor, buffer);
}
