/* The files that hold a job's buffers, and how they are mapped. Any thread. */
#pragma once

#include "common/error.h"
#include "common/util.h"

/* In the order of gradd.proto's Region. */
enum region { REGION_WEIGHTS, REGION_GRADIENTS, REGION_STATE, REGION_COUNT };

#define HUGE_PAGE (2 * MIB)

/* A run of bytes in a file. */
struct span {
    uint64_t offset, size;
};

/* Maps a span, shared and writable, at an address that lets the kernel use huge pages. The offset
 * is a multiple of HUGE_PAGE and the size is not zero. Undo it with munmap(). */
gradd_code region_map(int fd, struct span span, void **out, gradd_error *error);
