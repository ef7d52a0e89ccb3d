/* What a replica's trainer sends through the job's door during backward: tensors whose gradients
 * are in their buffers. It is a hint, so one that is lost, late or wrong costs only time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MOST_ANNOUNCED = 254 };

/* The message ends with the last tensor. */
struct announcement {
    uint64_t step; /* the number of the step that they are for */
    uint32_t tensors[MOST_ANNOUNCED];
};

static inline size_t announcement_size(size_t count) {
    return offsetof(struct announcement, tensors) + count * sizeof(uint32_t);
}
