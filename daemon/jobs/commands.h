/* What a trainer asks of its job. The loop's thread only.
 *
 * The job must work (its `fate` is GRADD_OK) and have no command in flight. A function that returns
 * an error has changed nothing. One that takes a waiter and succeeds tells it the result later;
 * written data must stay valid until then. */
#pragma once

#include "daemon/jobs/job.h"

struct declaration {
    struct groups groups;
    const struct tensor_spec *specs;
    uint32_t count;
    struct gpu_request gpu;
};

/* On success, `job->catalog.staged` describes the new tensors. */
gradd_code job_declare(struct job *job, const struct declaration *declaration,
                       struct waiter *waiter, gradd_error *error);

/* The number that the trainer's next tensor gets. */
uint32_t job_known_tensors(const struct job *job);

/* job_declare() for a declaration that a resumed job already has. */
gradd_code job_redeclare(struct job *job, const struct declaration *declaration,
                         struct waiter *waiter, gradd_error *error);

gradd_code job_write(struct job *job, struct place place, const void *data, struct waiter *waiter,
                     gradd_error *error);
/* `place.size` is that of the payload. */
gradd_code job_write_payload(struct job *job, struct place place, const void *payload,
                             struct waiter *waiter, gradd_error *error);
gradd_code job_read(struct job *job, struct place place, struct waiter *waiter, gradd_error *error);

struct row_spec {
    uint32_t tensor;
    struct row_list list;
};

struct step_spec {
    uint64_t number;
    struct groups groups;
    const uint32_t *ready, *reloaded, *counted_elsewhere;
    const struct row_spec *rows;
    size_t ready_count, reloaded_count, counted_elsewhere_count, row_count;
    struct step_request request;
    bool hold_state;
};

/* Whether `job->last_decision` is already the answer to this step. */
bool job_has_answer(const struct job *job, uint64_t number);

/* On success, `job->last_decision` is the answer, unless `unplaced` is set: then the job's state
 * must move first, and the waiter is not used. */
gradd_code job_step(struct job *job, const struct step_spec *step, struct waiter *waiter,
                    bool *unplaced, gradd_error *error);

gradd_code job_restore(struct job *job, struct progress progress, struct waiter *waiter,
                       gradd_error *error);
