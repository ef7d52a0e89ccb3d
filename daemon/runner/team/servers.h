/* What a team does only for its parameter servers (common/servers.h). The main thread only. */
#pragma once

#include "daemon/runner/team/team.h"

/* Sets the roster's holdings for the members that are not `fixed`, which have no tensors yet. */
void servers_place_shards(struct team *team, const bool *fixed);

/* Before a step. A trainer may have written to its weights or its tensors' step counts, and a guest
 * has no trainer to do the same. So each takes rank 0's counts, and the weights that differ. */
gradd_code servers_follow_weights(struct team *team, gradd_error *error);
