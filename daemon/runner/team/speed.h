/* How fast this runner updates, for sizing shards. The main thread only. */
#pragma once

#include "daemon/runner/workers.h"
#include "kernels/kernels.h"

/* In elements per second, from some milliseconds of the rule's kernel on all workers; 0 if there is
 * no memory to try it on. */
double update_speed(const struct rule *rule, enum isa isa, struct workers *workers);
