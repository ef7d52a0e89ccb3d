/* The table of jobs, and a job's life. The loop's thread only.
 *
 *     attached ──the trainer leaves──▶ detached (named jobs only) ──retention──▶ ended
 *
 * At any point a job can be ended, or fail because its runner died. Either way its memory is then
 * released. A failed job stays in the table to say why. The struct lives until the job has ended,
 * been released, and lost its trainer. */
#pragma once

#include "common/sockets.h"
#include "daemon/jobs/catalog.h"
#include "daemon/jobs/process.h"
#include "daemon/jobs/residence.h"
#include "kernels/kernels.h"

struct caller {
    uid_t uid;
    gid_t gid;
    pid_t pid; /* 0 if it is in a pid namespace that the daemon cannot see */
};

/* Zero it, and set the members above the gap. */
struct jobs {
    uv_loop_t *loop;
    const struct node_config *config;
    enum isa isa;
    struct pool pool;
    struct gpus gpus;
    double started;                       /* monotonic_seconds() */
    void (*on_change)(struct jobs *jobs); /* `holding` has changed */

    struct job *first; /* the jobs that have not ended, oldest first */
    uint32_t count;
    uint32_t holding; /* the jobs that have not both ended and been released */
    uint64_t opened;
    bool closing;
};

struct job {
    struct jobs *jobs;
    struct job *next;
    char name[MAX_JOB_NAME + 1];
    struct caller owner;
    struct started started;
    struct job_config config;
    bool named, attached, ended, released;
    gradd_error fate; /* GRADD_OK while the job works; then why it does not */

    struct catalog catalog;
    struct residence residence;
    uint64_t charged; /* in the host's pool */
    int control_fd, region_fds[REGION_COUNT];
    int runner_door,
        trainer_door; /* a socket's two ends; the trainer's is kept until it is fetched */
    struct job_control *control;
    uint8_t ticket[TICKET_SIZE];
    bool ticket_valid;

    struct progress progress;
    struct decision last_decision;
    double step_started, last_step_seconds, total_step_seconds;

    struct process *runner;
    /* The command in flight. `finish` sees its result before `waiter` does. */
    struct waiter *waiter;
    void (*finish)(struct job *job, bool succeeded, const void *data, size_t size);
    uint64_t last_charge; /* refunded if the command fails */

    struct waiter *awaiting_release;
    uv_timer_t retention;
    uv_work_t release;
};

/* Checked values. */
struct job_spec {
    const char *name; /* empty for an unnamed job */
    const struct rule *rule;
    struct job_config config;
    bool streamed;
};

/* Admits a job and starts its runner. On success the caller is attached, whatever `waiter` is
 * told, until job_detach(). */
gradd_code job_open(struct jobs *jobs, const struct caller *caller, const struct job_spec *spec,
                    struct waiter *waiter, struct job **out, gradd_error *error);

/* Sends the job's files to its trainer, once. */
void job_hand_over(struct job *job, int socket);

/* The trainer has died. A step that waits for its GPU gives up. */
void job_abandon(struct job *job);

/* The trainer is gone, and has no command in flight. `job` must not be used afterwards. */
void job_detach(struct job *job);

/* Ends the job, if it has not ended. `why` completes "job NAME ...". Returns true if its memory is
 * already released; otherwise `waiter`, which may be null, is told when it is. */
bool job_end(struct job *job, const char *why, struct waiter *waiter);

/* Ends every job, and admits no more. */
void jobs_close(struct jobs *jobs);

/* For commands.c: sends a command to a job that works and has none in flight. */
void job_send(struct job *job, const struct command *command, const void *payload,
              void (*finish)(struct job *, bool succeeded, const void *data, size_t size),
              struct waiter *waiter);
