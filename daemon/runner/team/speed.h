/* How fast runners update, for sizing shards. The main thread only. */
#pragma once

#include "daemon/runner/workers.h"
#include "kernels/kernels.h"

struct speed {
    double rate;   /* in elements per second; 0 if it is not known */
    uint64_t kind; /* the same for runners with the same processor, instructions and threads */
};

/* From some milliseconds of the rule's kernel on all workers, if there is memory to try it on. */
struct speed speed_try(const struct rule *rule, enum isa isa, struct workers *workers);

/* The size of one runner's shard, from 0.25 to 1, which is that of the fastest. */
double speed_weight(const struct speed *all, uint32_t count, uint32_t which);
