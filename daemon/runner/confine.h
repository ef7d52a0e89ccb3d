/* Makes a runner its job's own. Call it before any thread starts. */
#pragma once

#include <sys/types.h>

#include "common/channel.h"

/* Moves every thread to the CPUs of a new trainer. Any time. */
void confine_to_cpus_of(pid_t trainer);

/* Takes the trainer's CPUs and the owner's rights, drops every fd but the job's, and arranges to
 * die with gradd. `cpus` gets the number of CPUs taken. */
gradd_code confine(const struct start_command *start, unsigned *cpus, gradd_error *error);
