/* Private to spilling/. */
#pragma once

#include "daemon/jobs/job.h"

static inline bool is_mapped(const struct job *job) { return job->config.page_size != 0; }

/* All but the host's room. `staged` counts the declaration in progress too. */
struct spill_inputs spilling_describe(const struct job *job, bool staged);
/* Adds that; see host_room() for `coming`. */
struct room spilling_find_room(const struct job *job, uint64_t coming, struct spill_inputs *inputs);

/* Charges the job for `now` and `goal`, whatever the limits. */
void spilling_settle(struct job *job);

void spilling_set_untaken(struct job *job, uint64_t bytes);

/* The error, and the `shortage`, for a job that would cost this much of the host. */
gradd_code spilling_refuse(struct job *job, struct room room, uint64_t cost, gradd_error *error);
