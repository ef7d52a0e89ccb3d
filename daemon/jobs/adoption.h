/* Taking in a job whose daemon has gone, from its trainer or from systemd. The loop's thread only.
 * The files are as untrusted as any other input: they are their owner's to write. */
#pragma once

#include "daemon/jobs/job.h"

/* Takes over `fds`, of which there are FILE_COUNT to MOST_FILES, whatever it returns. The job is
 * left detached. */
gradd_code job_adopt(struct jobs *jobs, const struct caller *owner, const int *fds, size_t count,
                     struct job **out, gradd_error *error);
