/* The checkpoints that a team's ranks have written of one step, side by side in one directory. Each
 * has the state that its rank held. Only their manifests are read here. Any thread. */
#pragma once

#include "daemon/runner/checkpoint/directory.h"

/* When a rank has finished one checkpoint, another may still be writing the one before. */
enum { LEAST_KEPT_OF_A_SHARD = 3 };

struct sibling {
    struct entry entry;
    struct author author;
};

struct set {
    struct sibling *all; /* newest first */
    size_t count;
};

static inline void set_free(struct set *set) { free(set->all); }
#define AUTO_SET __attribute__((cleanup(set_free)))

/* Those in `directory` that belong with this one, itself included. A failure sets errno. */
bool set_list(int directory, const struct manifest *manifest, struct set *out);

/* That of this rank, or else of the lowest. Null if there is none. */
const struct sibling *set_choose(const struct set *set, uint32_t rank);

/* Whether it is of this job, as any of its ranks names it. */
bool set_is_of_job(const struct manifest *manifest, const char *job, uint32_t rank);

/* Of the newest in `directory` with just this name, if there is any. */
bool set_newest_author(int directory, const char *job, struct author *out);

/* How many of its newest checkpoints a rank must keep, so that a whole set is left. */
uint64_t set_least_kept(int directory, const struct manifest *newest);
