#include "daemon/jobs/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "daemon/log.h"

static void free_job(uv_handle_t *retention) {
    struct job *job = retention->data;
    catalog_free(&job->catalog);
    free(job);
}

static void free_if_unused(struct job *job) {
    if (job->ended && job->released && !job->attached)
        uv_close((uv_handle_t *)&job->retention, free_job);
}

static void stop_holding(struct job *job) {
    job->jobs->holding--;
    job->jobs->on_change(job->jobs);
}

/* Freeing gigabytes takes the kernel a while, so this runs off the loop. */
static void close_files(uv_work_t *release) {
    struct job *job = CONTAINER_OF(release, struct job, release);
    if (job->control)
        munmap(job->control, sizeof *job->control);
    cleanup_close(&job->control_fd);
    cleanup_close(&job->runner_door);
    cleanup_close(&job->trainer_door);
    for (enum region region = 0; region < REGION_COUNT; region++)
        cleanup_close(&job->region_fds[region]);
}

static void on_released(uv_work_t *release, int status) {
    (void)status;
    struct job *job = CONTAINER_OF(release, struct job, release);
    pool_refund(&job->jobs->pool, job->charged);
    job->charged = 0;
    residence_release(&job->residence);
    while (job->awaiting_release) {
        struct waiter *waiter = job->awaiting_release;
        job->awaiting_release = waiter->next;
        waiter->done(waiter, NULL, NULL, 0);
    }
    job->released = true;
    if (job->ended)
        stop_holding(job);
    free_if_unused(job);
}

static void fail_job(struct job *job, const char *cause) {
    error_set(&job->fate, GRADD_ABORTED,
              "job \"%s\" failed: %.600s, so its state is lost and a step may be half applied; "
              "restart the trainer from a checkpoint",
              job->name, cause);
    log_event("%s (user %u)", job->fate.message, job->owner.uid);
}

static void on_reply(void *context, const gradd_error *error, const void *data, size_t size) {
    struct job *job = context;
    struct waiter *waiter = job->waiter;
    job->waiter = NULL;
    if (error && error->code == GRADD_ABORTED && job->fate.code == GRADD_OK) {
        fail_job(job, error->message);
        process_stop(job->runner);
        error = &job->fate;
    }
    if (job->finish)
        job->finish(job, !error, data, size);
    waiter->done(waiter, error, data, size);
}

static void on_runner_exit(void *context, const char *cause) {
    struct job *job = context;
    job->runner = NULL;
    job->ticket_valid = false;
    if (job->fate.code == GRADD_OK) {
        char phrase[256];
        (void)snprintf(phrase, sizeof phrase, "its runner %s", cause);
        fail_job(job, phrase);
    }
    if (job->waiter)
        on_reply(job, &job->fate, NULL, 0);
    uv_queue_work(job->jobs->loop, &job->release, close_files, on_released);
}

void job_send(struct job *job, const struct command *command, const void *payload,
              void (*finish)(struct job *, bool succeeded, const void *data, size_t size),
              struct waiter *waiter) {
    job->waiter = waiter;
    job->finish = finish;
    process_send(job->runner, command, payload);
}

static void unlist(struct job *job, const char *why) {
    struct job **link = &job->jobs->first;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    job->jobs->count--;
    job->ended = true;
    job->ticket_valid = false;
    uv_timer_stop(&job->retention);
    if (job->fate.code == GRADD_OK)
        error_set(&job->fate, GRADD_ABORTED,
                  "job \"%s\" %s, and its state is gone; start a new one, from a checkpoint",
                  job->name, why);
    log_event("job \"%s\" of user %u %s after %" PRIu64 " steps", job->name, job->owner.uid, why,
              job->progress.completed_steps);
}

bool job_end(struct job *job, const char *why, struct waiter *waiter) {
    const bool released = job->released;
    if (!released && waiter) {
        waiter->next = job->awaiting_release;
        job->awaiting_release = waiter;
    }
    if (job->ended)
        return released;
    unlist(job, why);
    if (job->runner)
        process_stop(job->runner);
    if (released)
        stop_holding(job);
    free_if_unused(job);
    return released;
}

static void on_retention_over(uv_timer_t *timer) {
    job_end(timer->data, "outlived its retention", NULL);
}

void job_hand_over(struct job *job, int socket) {
    int fds[REGION_COUNT + 1] = {[REGION_COUNT] = job->trainer_door};
    memcpy(fds, job->region_fds, sizeof job->region_fds);
    socket_send_fds(socket, fds, COUNT_OF(fds));
    close(take_fd(&job->trainer_door)); /* so that the runner sees the trainer close its own */
    job->ticket_valid = false;
}

void job_abandon(struct job *job) {
    if (job->runner)
        shutdown(job->runner_door, SHUT_RDWR);
}

void job_detach(struct job *job) {
    job_abandon(job);
    job->attached = false;
    job->ticket_valid = false;
    if (job->ended) {
        free_if_unused(job);
    } else if (!job->named) {
        job_end(job, "lost its trainer", NULL);
    } else {
        log_event("job \"%s\" of user %u lost its trainer, and is kept", job->name, job->owner.uid);
        uv_timer_start(&job->retention, on_retention_over,
                       (uint64_t)(job->jobs->config->retention * 1000), 0);
    }
}

void jobs_close(struct jobs *jobs) {
    jobs->closing = true;
    while (jobs->first)
        job_end(jobs->first, "ended because gradd shut down", NULL);
}

static gradd_code admit(const struct jobs *jobs, uid_t uid, const char *name, gradd_error *error) {
    if (jobs->closing)
        return FAIL(error, GRADD_UNAVAILABLE, "gradd is shutting down; start it again");
    for (const struct job *job = jobs->first; job; job = job->next) {
        if (job->owner.uid != uid || strcmp(job->name, name) != 0)
            continue;
        return FAIL(error, GRADD_ALREADY_EXISTS,
                    "you already have a job \"%s\", %s; choose another name, or remove it with "
                    "`gradctl rm`",
                    name,
                    job->attached ? "with a live trainer" : "which this version cannot resume");
    }
    if (jobs->count >= jobs->config->max_jobs)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the daemon already has %u jobs; remove one, or raise max_jobs", jobs->count);
    return GRADD_OK;
}

static gradd_code create_memory(struct job *job, gradd_error *error) {
    static const char *const names[REGION_COUNT] = {"gradd-weights", "gradd-gradients",
                                                    "gradd-state"};
    for (enum region region = 0; region < REGION_COUNT; region++)
        TRY(pool_create_file(names[region], 0, &job->region_fds[region], error));
    TRY(pool_create_file("gradd-control", sizeof *job->control, &job->control_fd, error));
    void *control;
    TRY(region_map(job->control_fd, (struct span){0, sizeof *job->control}, &control, error));
    job->control = control;

    struct job_description *description = &job->control->description;
    *description = (struct job_description){JOB_MEMORY_MAGIC, JOB_MEMORY_VERSION,
                                            .named = job->named, .config = job->config};
    (void)snprintf(description->rule, sizeof description->rule, "%s", job->catalog.rule->name);
    const double scale = job->config.loss_scale;
    job->progress.loss_scale = scale == LOSS_SCALE_DYNAMIC ? FIRST_DYNAMIC_LOSS_SCALE
                               : scale == LOSS_SCALE_NONE  ? 1
                                                           : scale;
    job->control->progress = job->progress;
    return GRADD_OK;
}

static gradd_code equip(struct job *job, gradd_error *error) {
    if (getrandom(job->ticket, sizeof job->ticket, 0) != sizeof job->ticket)
        return FAIL(error, GRADD_INTERNAL, "cannot get random bytes: %m");
    TRY(create_memory(job, error));
    int door[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, door) != 0)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "cannot make a socket: %m; see the daemon's `ulimit -n`");
    job->runner_door = door[0];
    job->trainer_door = door[1];
    const struct process_options options = {
        .loop = job->jobs->loop,
        .control_fd = job->control_fd,
        .region_fds = job->region_fds,
        .door_fd = job->runner_door,
        .heartbeat = &job->control->heartbeat,
        .timeout = job->jobs->config->runner_timeout,
        .on_reply = on_reply,
        .on_exit = on_runner_exit,
        .context = job,
    };
    return process_start(&options, &job->runner, error);
}

static void finish_start(struct job *job, bool succeeded, const void *data, size_t size) {
    if (!succeeded) {
        job_end(job, "could not start", NULL);
        return;
    }
    memcpy(&job->started, data, min_u64(size, sizeof job->started - 1));
    log_event("job \"%s\" of user %u started: %s on %u threads", job->name, job->owner.uid,
              job->catalog.rule->name, job->started.threads);
}

gradd_code job_open(struct jobs *jobs, const struct caller *caller, const struct job_spec *spec,
                    struct waiter *waiter, struct job **out, gradd_error *error) {
    TRY(admit(jobs, caller->uid, spec->name, error));
    const char *setting = gpu_required_by(&spec->config.gpu);
    if (setting && jobs->gpus.count == 0)
        return FAIL(error, GRADD_UNIMPLEMENTED, "the job has %s, but the daemon has no GPU: %.800s",
                    setting, jobs->gpus.problem.message);
    struct job *job = malloc(sizeof *job);
    if (!job)
        return FAIL_NO_MEMORY(error);
    *job = (struct job){
        .jobs = jobs,
        .owner = *caller,
        .config = spec->config,
        .named = *spec->name,
        .attached = true,
        .catalog = {.rule = spec->rule,
                    .accumulates = spec->config.accumulation_steps > 1,
                    .streamed = spec->streamed,
                    .segment_elements = spec->config.gpu.segment_elements},
        .control_fd = -1,
        .region_fds = {-1, -1, -1},
        .runner_door = -1,
        .trainer_door = -1,
        .ticket_valid = !spec->streamed,
    };
    if (job->named)
        (void)snprintf(job->name, sizeof job->name, "%s", spec->name);
    else
        (void)snprintf(job->name, sizeof job->name, "@%" PRIu64, ++jobs->opened);
    const gradd_code code = equip(job, error);
    if (code != GRADD_OK) {
        close_files(&job->release);
        free(job);
        return code;
    }
    uv_timer_init(jobs->loop, &job->retention);
    job->retention.data = job;

    struct job **link = &jobs->first;
    while (*link)
        link = &(*link)->next;
    *link = job;
    jobs->count++;
    jobs->holding++;
    jobs->on_change(jobs);

    const struct command start = {
        COMMAND_START,
        .start = {caller->uid, caller->gid, caller->pid, (uint32_t)jobs->config->threads,
                  jobs->isa},
    };
    job_send(job, &start, NULL, finish_start, waiter);
    *out = job;
    return GRADD_OK;
}
