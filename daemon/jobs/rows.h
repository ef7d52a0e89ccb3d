/* Gradients that come as lists of rows: the room for them, and their part in a step. These are
 * requests, as in commands.h. The lists themselves are the runner's to check. */
#pragma once

#include "daemon/jobs/commands.h"

/* On success, `job->row_room` holds at least that many bytes and rows. */
gradd_code job_reserve_rows(struct job *job, uint64_t size, uint64_t rows, struct waiter *waiter,
                            gradd_error *error);

/* `bytes` are of the room. */
gradd_code job_write_rows(struct job *job, struct span bytes, const void *data,
                          struct waiter *waiter, gradd_error *error);

/* Follows catalog_check_ready(), and checks that the job's rule takes the step's lists. */
gradd_code job_check_rows(struct job *job, const struct step_spec *step, gradd_error *error);

/* Adds the step's lists to the request and the marks in the control file. */
void job_request_rows(struct job *job, const struct step_spec *step);

/* Takes the room of a job that is being adopted, and adds its cost to `bytes`. */
gradd_code job_adopt_rows(struct job *job, struct row_room room, uint64_t state_size,
                          uint64_t *bytes, gradd_error *error);
