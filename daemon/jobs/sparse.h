/* gradd's side of a job's sparse manager, which the runner carries out. The loop's thread only. */
#pragma once

#include "daemon/jobs/commands.h"

struct process_spec {
    uint64_t number;
    uint32_t tensor;
    bool in_blocks;
    const struct tensor_spec *reshaped; /* null for the declared shape */
};

/* As for commands.h. On success, the tensor's ledger has the answer. */
gradd_code job_process(struct job *job, const struct process_spec *spec, struct waiter *waiter,
                       gradd_error *error);

/* The others may be called while a command is in flight. */

/* Refuses a job that has no manager, or no memory left to keep one in. */
gradd_code job_check_sifts(const struct job *job, gradd_error *error);

/* Refuses a name that no tensor has. */
gradd_code job_check_parameter(const struct job *job, const char *name, gradd_error *error);

/* Of every tensor of that name. A null `threshold` gives them the job's again. */
gradd_code job_set_threshold(struct job *job, const char *name, const double *threshold,
                             gradd_error *error);
