/* A directory of checkpoints, which other jobs may be writing to as well. A checkpoint appears and
 * disappears by a rename, from or to a hidden "partial" name. Whoever has a partial one holds a
 * lock on its manifest, so any without a lock is litter.
 *
 * Any thread. Functions that return bool, or an fd, set errno when they fail. */
#pragma once

#include "daemon/runner/checkpoint/manifest.h"

enum { ENTRY_NAME_SIZE = 56 };

struct entry {
    uint64_t serial, step;
    char name[ENTRY_NAME_SIZE];
};

/* Opens it, after making it and its parents if need be. */
int directory_make(const char *path);

/* Whether `path`, which may be empty, leads to it. */
bool directory_is(int directory, const char *path);

/* All that is named like a checkpoint, newest first, in an array to be freed. */
bool directory_list(int directory, struct entry **out, size_t *count);

/* Removes what dead writers have left. */
void directory_sweep(int directory);

/* Removes the job's oldest checkpoints, until `kept` are left with `newest`. Calls `progress` as it
 * goes. What cannot be removed stays. */
void directory_prune(int directory, const char *job, const struct entry *newest, uint64_t kept,
                     void (*progress)(void));

struct partial {
    int parent, fd, lock;
    char name[ENTRY_NAME_SIZE]; /* empty if there is nothing to remove */
};

/* With an empty manifest. Close it even after a failure. */
bool partial_create(struct partial *out, int directory);

/* Durably makes it the directory's newest checkpoint. */
bool partial_publish(struct partial *partial, uint64_t step, struct entry *out);

/* Removes it, unless it has been published. */
void partial_close(struct partial *partial);
