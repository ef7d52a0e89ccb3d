/* The rules that a job can have: the kernels' own, and "none", which updates nothing and makes the
 * job a sparse manager on its own. Any thread. */
#pragma once

#include "kernels/rule.h"

/* Null if there is none of that name. */
const struct rule *job_rule_find(const char *name);

bool rule_is_none(const struct rule *rule);
