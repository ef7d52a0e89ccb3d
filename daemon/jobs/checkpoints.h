/* A job's records and checkpoints, which its runner reads and writes. As for commands.h. */
#pragma once

#include "daemon/jobs/job.h"

/* On success, `job->records` is the room. */
gradd_code job_reserve(struct job *job, uint64_t size, struct waiter *waiter, gradd_error *error);

gradd_code job_check_record(const struct job *job, struct span record, gradd_error *error);

/* Charges the buffer that the job's checkpoints go through, once. */
void job_grant_checkpoint_buffer(struct job *job);

/* An empty `directory` is the job's checkpoint_dir. */
gradd_code job_checkpoint(struct job *job, const char *directory, struct span record,
                          struct waiter *waiter, gradd_error *error);
void job_await_checkpoint(struct job *job, bool wait, struct waiter *waiter);
/* The waiter gets what the runner says is a struct found_checkpoint. */
gradd_code job_find_checkpoint(struct job *job, const char *directory, struct find_command find,
                               struct waiter *waiter, gradd_error *error);
gradd_code job_load_checkpoint(struct job *job, const char *path, struct span record,
                               bool record_only, struct waiter *waiter, gradd_error *error);

/* Has the runner write one when it is stopped, if the job has a place for it. */
void job_checkpoint_at_exit(struct job *job);
/* Says what came of that, and of any other, as the runner exits. */
void job_log_last_checkpoint(struct job *job);

/* The runner's report, made printable. A failure that is new is logged. */
struct checkpoint_news {
    uint64_t started, finished, failed, step;
    char path[PATH_MAX], failure[1020];
};

void job_checkpoint_news(struct job *job, struct checkpoint_news *out);
