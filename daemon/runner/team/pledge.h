/* A Join or a Sync is done once the verdict of its last meeting is in. A member that crashes before
 * it has answered gets the request again, when the others have gone on. As for team.h. */
#pragma once

#include "daemon/runner/team/facts.h"
#include "daemon/runner/team/team.h"

/* A Sync is known by its number. One that has none, 0, is never taken for a repeat. */
#define JOIN_REQUEST UINT64_MAX

/* The last meeting. The one before it in which members brought only a digest was of another kind.
 */
gradd_code pledge_meet(struct team *team, enum occasion occasion, uint64_t request,
                       gradd_error *error);

/* Whether that meeting has ended for this request. It waits for the coordinator alone. */
bool pledge_is_kept(struct team *team, uint64_t request);
