/* Ranks that step alone, and merge their weights every so often (docs/slow-links.md).
 *
 * A merge is the end of the step that it follows, which is not answered before: the job is
 * `spreading`. Its exchange changes only scratch, and one meeting then commits it for all or for
 * none. As for team.h. */
#pragma once

#include <pthread.h>

#include "daemon/runner/decide.h"
#include "daemon/runner/exchange/reduce.h"

struct team;

/* With outer_delay, a thread exchanges while the next steps are taken. Zero it at first. */
struct merger {
    struct routes routes;
    struct load load;
    pthread_t thread;
    bool flying;
    uint64_t update; /* whose snapshot it has, or is getting, the mean of; or 0 */
    gradd_code code;
    gradd_error error;
};

/* Whether the update that brings the job to this many is followed by a merge. */
bool merge_is_due(const struct team_config *config, uint64_t updates);
/* Whether its weights are kept for a later one. */
bool merge_takes_snapshot(const struct team_config *config, uint64_t updates);

/* Before a step's decision: checks that the members agree, and sets the overflow in `inputs` if any
 * has one, or a sum of squares that is not finite. */
gradd_code team_step_alone(struct team *team, struct step_inputs *inputs, double sum_squares,
                           gradd_error *error);

/* For a job that is `spreading`, which it then no longer is. Idle members only look on. */
gradd_code team_merge(struct team *team, gradd_error *error);
/* Carries out a merge that the team has committed. */
gradd_code merge_commit(struct team *team, gradd_error *error);
/* In a new runner: finishes one that was being carried out. */
gradd_code merge_recover(struct team *team, gradd_error *error);

/* After a step that has taken a snapshot. If it fails, the merge does the exchange itself. */
void merge_take_off(struct team *team);
/* Waits for the thread and drops its result. It comes before any other use of the engine, and any
 * change of the job but a step. */
void merge_land(struct team *team);

/* Likewise, but it makes the exchange fail. */
void merge_abandon(struct team *team);

/* Makes these tensors' weights the members' mean, once for the Sync of that number. */
gradd_code team_average(struct team *team, uint32_t first, uint32_t end, uint64_t sync,
                        gradd_error *error);
