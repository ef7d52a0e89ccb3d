/* The part of a probe's report that needs the pools' accounts. The loop's thread only. */
#pragma once

#include "daemon/probe/probe.h"

/* Adds the levels to a report that has all else. No inquiry may be being served. */
gradd_code report_levels(const struct probe *probe, const struct inquiry *inquiry, json_t *report,
                         gradd_error *error);
