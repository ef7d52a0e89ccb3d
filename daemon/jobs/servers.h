/* The job table's part in parameter servers (common/servers.h): a guest in this daemon, and rank
 * 0's job, the patron of guests elsewhere. As for commands.h. */
#pragma once

#include "daemon/jobs/commands.h"

/* ---- A guest ---- */

/* Whether the job works, and is a guest. */
bool job_is_guest(const struct job *job);

/* Refuses any order for a user whom this node does not serve. */
gradd_code jobs_check_serves(const struct jobs *jobs, uid_t uid, gradd_error *error);

/* Refuses a new guest that the node's settings have no room for. One of its name makes way. */
gradd_code jobs_check_guest(const struct jobs *jobs, uid_t uid, const char *name,
                            gradd_error *error);

struct job *jobs_find_guest(const struct jobs *jobs, uid_t uid, const struct guest_record *which);

/* job_write() for those of a whole array's bytes that the job holds. */
gradd_code job_write_held(struct job *job, struct place place, const void *data,
                          struct waiter *waiter, gradd_error *error);

/* ---- A patron ---- */

/* Whether its trainer's requests are for its guests too. */
bool job_is_patron(const struct job *job);

/* Whether the guests are all reached through loopback. */
bool job_has_only_local_guests(const struct job *job);

/* Ends the team, and so whatever the runner is waiting for. `why` starts with the server. */
void job_lose_guest(struct job *job, const char *why);

/* Whether it has ended for good, and was the patron of guests. Before its files are closed. */
bool job_owes_dismissal(const struct job *job);

/* Not the loop's thread, once its memory has been released. */
void job_dismiss_guests(const struct job *job);
