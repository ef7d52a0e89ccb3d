/* What a pooled job's segments cost, and what the pools have room for. Private to residence/. */
#pragma once

#include "daemon/jobs/job.h"

static inline bool may_offload(const struct job *job) {
    return job->config.gpu.offload != GRADD_OFFLOAD_NEVER;
}

/* Works the segments' costs out again if the catalog has changed. */
gradd_code accounts_measure(struct job *job, gradd_error *error);

/* What the job's segments may take of the pool, if that is to be filled to this share at most. */
int64_t accounts_device_room(const struct job *job, double share);

/* The bytes of the whole GPU that offload_threshold leaves to others. */
uint64_t accounts_keep_free(const struct job *job);

/* Where the state belongs now. The costs must have been measured. */
struct placement_goal accounts_goal(const struct job *job, bool on_host);

/* Completes "... is left": the setting that is tighter than the pool, if one is. */
const char *accounts_device_limit(const struct job *job);

/* The error for state that has only `room` on the GPU. */
gradd_code accounts_no_room(const struct job *job, int64_t room, gradd_error *error);

/* Makes one of the job's charges in the GPU's pool, or its charge in the host's, `bytes`. Lowering
 * it never fails. */
gradd_code accounts_recharge(struct job *job, uint64_t *charge, uint64_t bytes, gradd_error *error);
gradd_code accounts_recharge_host(struct job *job, uint64_t bytes, gradd_error *error);

/* Gives back what was charged for a move and is not in use after it. */
void accounts_refund_unused(struct job *job);
