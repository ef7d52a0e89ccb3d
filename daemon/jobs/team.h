/* gradd's side of a job that spans ranks, whose runner does the rest. As for commands.h. */
#pragma once

#include "daemon/jobs/commands.h"

/* On success, the job's team record has the port and the secret. */
gradd_code job_host(struct job *job, uint32_t world_size, bool loopback, struct waiter *waiter,
                    gradd_error *error);
gradd_code job_join(struct job *job, const struct team_place *place, struct waiter *waiter,
                    gradd_error *error);
gradd_code job_sync(struct job *job, struct sync_command sync, struct waiter *waiter,
                    gradd_error *error);
gradd_code job_catch_up(struct job *job, struct span record, bool record_only,
                        struct waiter *waiter, gradd_error *error);

/* What its runner holds for the exchange, which is charged with the job's first tensors. */
static inline uint64_t job_exchange_bytes(const struct job *job) {
    return job_exchanges(&job->config) ? STAGED_BUCKETS * job->config.team.bucket_mb * MIB : 0;
}

/* For a new trainer, which has yet to join. */
void job_forget_team(struct job *job);

/* Comes before anything of a request reaches the job's memory, where a prepared step may lie. */
gradd_code job_check_team(struct job *job, gradd_error *error);

/* Refuse what a team cannot do. */
gradd_code job_check_team_declaration(struct job *job, gradd_error *error);
gradd_code job_check_team_checkpoint(const struct job *job, gradd_error *error);
gradd_code job_check_team_step(const struct job *job, const struct step_spec *step,
                               gradd_error *error);
