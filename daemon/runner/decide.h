/* What a step does, from its request and its gradients' norm. Pure functions. */
#pragma once

#include "common/job_memory.h"

struct step_inputs {
    struct job_config config;
    struct progress before;
    struct step_request request;
};

/* What gradients are multiplied by as they are read. */
float decide_unscale(const struct step_inputs *inputs);

bool decide_ends_window(const struct step_inputs *inputs);
/* Whether the trainer has reported one, in this step or earlier in its window. */
bool decide_overflowed(const struct step_inputs *inputs);

/* Whether decide() needs the gradients' sum of squares. */
bool decide_needs_norm(const struct step_inputs *inputs);

/* `sum_squares` is over the unscaled, accumulated gradients, and is read only if needed. */
struct decision decide(const struct step_inputs *inputs, double sum_squares);
