/* The machine's processors, as the kernel describes them. Any thread. */
#pragma once

#include <stdint.h>

struct processors {
    char model[128]; /* printable; empty if the kernel gives none */
    uint32_t cores, threads_per_core, numa_nodes;
    uint64_t cache_bytes; /* of all last-level caches; 0 if unknown */
};

struct processors processors_read(void);
