/* What ties a job to the node's peers. Each does nothing on a node that has none. The loop's thread
 * only, unless a function says otherwise. */
#pragma once

#include "daemon/cluster/cluster.h"

struct job;
struct jobs;

/* Zero it at first. */
struct borrowing {
    struct cluster_member member;
    bool forgets_copies;
};

uint32_t jobs_peer_count(const struct jobs *jobs);

/* Refuses a new job whose periodic checkpoints would have no place. */
gradd_code borrowing_check_config(const struct jobs *jobs, const struct job_config *config,
                                  bool named, gradd_error *error);

/* Another thread, before a new job starts: hears what the peer levels have free. */
void borrowing_prepare(const struct job *job);

/* A new runner's lanes, or -1. The caller closes them, even after a failure. */
gradd_code borrowing_open_lanes(struct job *job, int lanes[RELAY_LANES], gradd_error *error);
/* Keeps its loans alive, from when it has a runner until it has been released. */
void borrowing_enter(struct job *job);
void borrowing_leave(struct job *job);

/* A script has opened it, so the copies of its name are now its own. */
void borrowing_note_trainer(const struct job *job);
void borrowing_note_name(struct job *job);

/* Its user is about to end it, so the copies that are its own go too. */
void borrowing_note_close(struct job *job);
void borrowing_note_removal(struct job *job);

/* Another thread, once its last runner has gone: ends its loans, unless it may come back. */
void borrowing_release(const struct job *job);
