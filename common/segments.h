/* How a job's tensors are cut into segments, the unit in which state is placed and in which
 * gradients and weights cross between a GPU and the host. gradd, the runner and the trainer each
 * work the same cuts out for themselves. No I/O; one thread at a time. */
#pragma once

#include "common/error.h"

#define NO_SEGMENT UINT32_MAX

/* The part of one tensor that lies in one segment. It starts on a chunk, and is never empty. */
struct slice {
    uint32_t tensor, segment;
    uint64_t first, count; /* elements of the tensor */
    uint64_t place;        /* the element of the segment at which it starts */
};

struct segment {
    uint32_t first_slice, end_slice;
    uint64_t elements; /* with padding */
};

struct cut_counts {
    uint32_t tensors, slices, segments;
};

/* Zero it at first. To take back whole declarations, put back their earlier `count`. */
struct cuts {
    struct cut_counts count, room;
    struct slice *slices;
    struct segment *segments;
    uint32_t *first_slice; /* by tensor, and one more for the end of the last */
};

/* Cuts the next tensor. The `first` of a declaration starts a segment. With `segment_elements` of
 * 0 it stays whole, in NO_SEGMENT, as a tensor on the CPU does. */
gradd_code cuts_add(struct cuts *cuts, uint64_t elements, uint64_t segment_elements, bool first,
                    gradd_error *error);
void cuts_free(struct cuts *cuts);

#define FOR_EACH_SLICE_BETWEEN(name, cuts, first, end)                                             \
    for (const struct slice *(name) = (cuts)->slices + (first); (name) < (cuts)->slices + (end);   \
         (name)++)
#define FOR_EACH_SLICE_IN_SEGMENT(name, cuts, index)                                               \
    FOR_EACH_SLICE_BETWEEN (name, cuts, (cuts)->segments[index].first_slice,                       \
                            (cuts)->segments[index].end_slice)
#define FOR_EACH_SLICE_OF_TENSOR(name, cuts, index)                                                \
    FOR_EACH_SLICE_BETWEEN (name, cuts, (cuts)->first_slice[index],                                \
                            (cuts)->first_slice[(index) + 1])
