/* Serves one inquiry: measures what the cache lacks, and reads what is free. Not the loop's thread;
 * of the node, it reads only what never changes. */
#pragma once

#include "daemon/probe/probe.h"

/* Makes the inquiry's report, but for its levels. */
gradd_code survey_run(struct probe *probe, struct inquiry *inquiry, gradd_error *error);
