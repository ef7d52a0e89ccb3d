/* What a team's errands are made of: meetings, and exchanges through the engine. Any of these can
 * return TEAM_REGROUPS. The main thread only. */
#pragma once

#include "daemon/runner/team/facts.h"
#include "daemon/runner/team/team.h"

static inline struct job_control *control_of(const struct team *team) {
    return team->work->memory->control;
}

static inline const struct job_config *config_of(const struct team *team) {
    return &team->work->memory->config;
}

/* What is brought starts with room for the facts' digest, and is as large for every member. The
 * team's `verdict` then has what each brought. */
gradd_code team_meet(struct team *team, enum occasion occasion, uint32_t first_tensor,
                     uint64_t *brought, size_t size, gradd_error *error);
/* The same, but only the first `least` bytes are of the same size for every member. */
gradd_code team_meet_unevenly(struct team *team, enum occasion occasion, uint64_t *brought,
                              size_t least, size_t size, gradd_error *error);
/* With nothing but the digest. */
gradd_code team_check_in(struct team *team, enum occasion occasion, uint32_t first_tensor,
                         gradd_error *error);

/* The team's `engine` may be used between these two, right after a meeting. It is connected at its
 * first use in each membership. The second takes the exchange's `code` and `error`. */
gradd_code team_begin_exchange(struct team *team, gradd_error *error);
gradd_code team_end_exchange(struct team *team, gradd_code code, gradd_error *error);

/* At a meeting: trades a greeting for each member against each member's for this one. */
gradd_code team_swap_greetings(struct team *team, void *greetings, size_t size, gradd_error *error);

/* Unless it is null, which it then is. */
void team_close_engine(struct engine **engine);

/* Closes the engines, and forgets the membership. */
void team_disband(struct team *team);

/* Fails unless the others know all of this job's tensors. */
gradd_code team_check_synced(const struct team *team, gradd_error *error);

/* Tells this membership's try at that step from any other. Never 0. */
uint64_t team_attempt(const struct team *team, uint64_t step);
