/* gradd's end of a runner's lanes (common/relay.h). Each has a thread, which ends with the runner.
 */
#pragma once

#include "daemon/cluster/cluster.h"

/* Makes a lane on which all that is asked is asked for `job`. The caller gives `out` to the runner,
 * and closes it. */
gradd_code relay_open(struct cluster *cluster, const struct borrower *job, int *out,
                      gradd_error *error);
