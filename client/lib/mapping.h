/* A job's memory as this process sees it, counted by reference. Private to libgradd. */
#pragma once

#include "client/lib/forks.h"
#include "gpu/gpu.h"

struct gradd_mapping {
    _Atomic size_t references;
    char *base;
    struct span span;
    struct gpu *gpu;             /* null for host memory */
    struct guarded_memory guard; /* of host memory */
    bool owns_fd;
};

/* Each starts with one reference. The caller keeps `fd`, and has entered the GPU. */
gradd_code mapping_of_file(int fd, struct span span, gradd_mapping **out, gradd_error *error);
gradd_code mapping_of_block(struct gpu *gpu, int fd, struct span span, gradd_mapping **out,
                            gradd_error *error);

/* Releases a mapping of a file whose fd is about to be closed. With `guard`, it is still kept from
 * forked children for as long as anyone retains it. */
void mapping_leave(gradd_mapping *mapping, bool guard);

/* The start of a file, copy-on-write. */
gradd_code mapping_of_copy(int fd, uint64_t size, gradd_mapping **out, gradd_error *error);

/* The address of what lies at `offset` in the region. */
static inline char *mapping_at(const gradd_mapping *mapping, uint64_t offset) {
    return mapping->base + (offset - mapping->span.offset);
}
