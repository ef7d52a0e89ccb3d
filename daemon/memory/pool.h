/* The host pool: the accounts of the RAM that jobs hold. The loop's thread only. */
#pragma once

#include "common/config.h"

struct pool {
    char name[LEVEL_NAME_SIZE];
    uint64_t capacity, used;
};

void pool_init(struct pool *pool, const struct level_config *config);

/* Refuses, with the sizes, what does not fit. */
gradd_code pool_charge(struct pool *pool, uint64_t bytes, gradd_error *error);
void pool_refund(struct pool *pool, uint64_t bytes);

/* A new file of shared memory that nobody can shrink, so no holder can fault another. */
gradd_code pool_create_file(const char *name, uint64_t size, int *out, gradd_error *error);

/* The lowest memory.max of the cgroup (v2) named in the file `membership` and of its ancestors
 * under `mount`; UINT64_MAX if there is none. */
uint64_t cgroup_memory_limit(const char *membership, const char *mount);
