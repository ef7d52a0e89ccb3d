/* The step of ranks that have shards of one model, and exchange no gradients. As for team.h. */
#pragma once

#include "daemon/runner/team/team.h"

/* After any inspection: gives the whole model's sum of squares, and sets the overflow in `inputs`
 * if any member has one. */
gradd_code team_add_shards(struct team *team, struct step_inputs *inputs, double *sum_squares,
                           gradd_error *error);
