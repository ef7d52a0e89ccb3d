/* Whether replicas exchange between their GPUs, or through the host. As for team.h. */
#pragma once

#include "daemon/runner/team/team.h"

/* Settles that at a meeting, unless the team has `chosen` in this membership, and connects its
 * `gpu_engine` if every member can use one. The team has its routes. */
gradd_code team_choose_way(struct team *team, gradd_error *error);

/* For a team that has that engine: team_reduce(), and the sending of an update's weights. */
gradd_code team_reduce_on_gpus(struct team *team, const struct load *load, gradd_error *error);
gradd_code team_spread_on_gpus(struct team *team, const struct load *load, gradd_error *error);
/* direct_trial(), whose result is for team_end_on_gpus(). */
gradd_code team_try_on_gpus(struct team *team, const struct load *load, gradd_error *error);
/* team_end_exchange(), but a GPU without room for the exchange makes the team go through the host.
 */
gradd_code team_end_on_gpus(struct team *team, gradd_code code, gradd_error *error);
