/* After an update, the weights go to the members that do not hold their state. Until a meeting has
 * shown that all have them, the step is not answered, so whoever misses some can be sent them
 * again. As for team.h. */
#pragma once

#include "daemon/runner/team/team.h"

/* For a job that is `spreading`, which it then no longer is. */
gradd_code team_spread(struct team *team, gradd_error *error);

/* In a new team, along the routes that the exchange has: all weights of the last step. */
gradd_code team_spread_all(struct team *team, gradd_error *error);

/* Whether the job has missed only the last meeting's verdict. It waits for the coordinator alone,
 * since the others may have gone on. */
bool team_has_spread(struct team *team);

/* When the team has ended: whether the job was `spreading`, but lacks nothing itself. */
bool team_give_up_spread(struct team *team);
