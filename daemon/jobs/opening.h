/* How a trainer gets a job: a new one, one that has lost its trainer, or its own again. The loop's
 * thread only.
 *
 * On success `waiter` is told later. If `*out` is then a job, the caller is attached, whatever the
 * waiter is told, until job_detach(). If it is null, another job was in the way: call again. */
#pragma once

#include "daemon/jobs/job.h"

gradd_code job_open(struct jobs *jobs, const struct caller *caller, const struct job_spec *spec,
                    struct waiter *waiter, struct job **out, gradd_error *error);

/* For a trainer that has outlived the job's last daemon, and knows `declarations` of its extents.
 */
gradd_code job_reopen(struct jobs *jobs, const struct caller *caller, const uint8_t id[JOB_ID_SIZE],
                      uint32_t declarations, struct waiter *waiter, struct job **out,
                      gradd_error *error);
