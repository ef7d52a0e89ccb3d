/* How members come to have one step: a new rank, or one that was left out, gets it from the others.
 *
 * Each membership starts with rounds, in which every member says what it wants. A round serves the
 * earliest want of enum want, for all that have it. So a member that repeats a request after a
 * crash is served again, wherever the others are. The rounds end when nobody wants anything. As for
 * team.h. */
#pragma once

#include "daemon/runner/device.h"
#include "daemon/runner/team/standings.h"
#include "daemon/runner/team/team.h"

/* Follows team_form(). Returns once the wish has been served, which for WANT_NOTHING means all the
 * others' wishes. The record's `outlook` is then up to date. */
gradd_code team_settle(struct team *team, struct device *device, struct wish wish,
                       gradd_error *error);

/* When every member has come to a step, and before it is committed: lets in the ranks that wait, if
 * this is the moment for it. The step then starts again. */
gradd_code team_admit(struct team *team, gradd_error *error);
