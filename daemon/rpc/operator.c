/* The Operator service. */
#include <stdio.h>
#include <string.h>

#include "daemon/jobs/checkpoints.h"
#include "daemon/rpc/identity.h"
#include "daemon/rpc/services.h"

static Gradd__V1__LevelInfo describe_level(struct pool *pool, struct gpu_info *gpu) {
    Gradd__V1__LevelInfo level = GRADD__V1__LEVEL_INFO__INIT;
    level.name = pool->name;
    level.kind = gpu ? "device" : "host";
    level.capacity_bytes = pool->capacity;
    level.used_bytes = pool->used;
    if (gpu) {
        level.gpu = gpu->uuid;
        level.model = gpu->name;
    }
    return level;
}

static void on_status(struct call *call, const void *request) {
    (void)request;
    struct jobs *jobs = call->jobs;
    Gradd__V1__LevelInfo storage[1 + MAX_GPUS] = {describe_level(&jobs->pool, NULL)};
    Gradd__V1__LevelInfo *levels[1 + MAX_GPUS] = {storage};
    for (uint32_t i = 0; i < jobs->gpus.count; i++) {
        storage[1 + i] = describe_level(&jobs->gpus.all[i].pool, &jobs->gpus.all[i].info);
        levels[1 + i] = &storage[1 + i];
    }

    Gradd__V1__DaemonInfo info = GRADD__V1__DAEMON_INFO__INIT;
    info.version = GRADD_VERSION;
    info.pid = (uint32_t)getpid();
    info.uptime_seconds = monotonic_seconds() - jobs->started;
    info.isa = (char *)isa_name(jobs->isa);
    info.threads = (uint32_t)jobs->config->threads;
    info.jobs = jobs->count;
    info.gpu_problem = jobs->gpus.problem.message;
    info.n_levels = 1 + jobs->gpus.count;
    info.levels = levels;
    call_respond(call, &info.base);
}

struct number {
    char text[12];
};

static struct number uid_text(uid_t uid) {
    struct number number;
    (void)snprintf(number.text, sizeof number.text, "%u", uid);
    return number;
}

/* A JobInfo and what it points at, so it is filled in place. */
struct description {
    Gradd__V1__JobInfo info;
    Gradd__V1__JobInfo__BytesByLevelEntry level[LEVEL_KINDS], *levels[LEVEL_KINDS];
    struct number uid;
    struct checkpoint_news news;
};

static void add_level(struct description *out, struct pool *pool, uint64_t bytes) {
    const size_t i = out->info.n_bytes_by_level++;
    gradd__v1__job_info__bytes_by_level_entry__init(out->levels[i] = &out->level[i]);
    out->level[i].key = pool->name;
    out->level[i].value = bytes;
    out->info.bytes_by_level = out->levels;
}

static void describe_gpu(struct job *job, struct description *out) {
    struct residence *residence = &job->residence;
    if (residence->home == HOME_HOST)
        return;
    out->info.gpu = residence->gpu;
    out->info.gpu_share = residence_share(residence, &job->catalog);
    out->info.offload_reason = residence->offload_reason;
    if (residence->pool)
        add_level(out, &residence->pool->pool, residence->shared_bytes + residence->device_bytes);
}

static void describe(struct job *job, struct description *out) {
    out->uid = uid_text(job->owner.uid);

    const bool failed = job->fate.code != GRADD_OK;
    const struct catalog_totals totals = catalog_totals(&job->catalog);
    Gradd__V1__JobInfo *info = &out->info;
    gradd__v1__job_info__init(info);
    info->name = job->name;
    info->user = *job->started.user ? job->started.user : out->uid.text;
    info->uid = job->owner.uid;
    info->state = failed ? "failed" : job->attached ? "attached" : "detached";
    info->failure = job->fate.message;
    info->rule = (char *)job->catalog.rule->name;
    info->tensors = job->catalog.count;
    info->parameters = totals.parameters;
    info->completed_steps = job->progress.completed_steps;
    info->completed_updates = job->progress.completed_updates;
    info->loss_scale = job->progress.loss_scale;
    info->state_bytes = failed ? 0 : totals.state_bytes;
    add_level(out, &job->jobs->pool, job->charged);
    describe_gpu(job, out);
    info->trainer_pid = job->attached ? (uint32_t)job->owner.pid : 0;
    info->runner_pid = job->runner ? (uint32_t)process_id(job->runner) : 0;
    info->isa = (char *)isa_name(job->jobs->isa);
    info->threads = job->started.threads;
    info->retention_seconds =
        job->attached ? 0 : (double)uv_timer_get_due_in(&job->retention) / 1000;
    info->runner_restarts = job->restarts;
    job_checkpoint_news(job, &out->news);
    info->checkpoint = out->news.path;
    info->checkpoint_failure = out->news.failure;
    info->last_step_seconds = job->last_step_seconds;
    info->total_step_seconds = job->total_step_seconds;
}

static bool may_see(const struct caller *caller, const struct job *job) {
    return job->owner.uid == caller->uid || caller_is_operator(caller);
}

/* Both arrays have room for every job. */
static void respond_list(struct call *call, struct description *descriptions,
                         Gradd__V1__JobInfo **infos) {
    Gradd__V1__JobList list = GRADD__V1__JOB_LIST__INIT;
    list.jobs = infos;
    for (struct job *job = call->jobs->first; job; job = job->next) {
        if (may_see(&call->caller, job)) {
            describe(job, &descriptions[list.n_jobs]);
            infos[list.n_jobs] = &descriptions[list.n_jobs].info;
            list.n_jobs++;
        }
    }
    call_respond(call, &list.base);
}

static void on_list_jobs(struct call *call, const void *request) {
    (void)request;
    const size_t room = (size_t)call->jobs->count + 1;
    struct description *descriptions = calloc(room, sizeof *descriptions);
    Gradd__V1__JobInfo **infos = calloc(room, sizeof(Gradd__V1__JobInfo *));
    if (descriptions && infos) {
        respond_list(call, descriptions, infos);
    } else {
        gradd_error error;
        (void)FAIL_NO_MEMORY(&error);
        call_fail(call, &error);
    }
    free(infos);
    free(descriptions);
}

static bool is_owned_by(const struct job *job, const char *user, size_t length) {
    const struct number uid = uid_text(job->owner.uid);
    return length &&
           ((strlen(uid.text) == length && memcmp(uid.text, user, length) == 0) ||
            (strlen(job->started.user) == length && memcmp(job->started.user, user, length) == 0));
}

/* Fails the call and returns null unless the caller may have the job. The answer never shows
 * whether another user's job exists. */
static struct job *find(struct call *call, const Gradd__V1__JobRequest *request) {
    const char *slash = strchr(request->name, '/');
    for (struct job *job = call->jobs->first; job; job = job->next) {
        const bool owner_matches =
            slash ? is_owned_by(job, request->name, (size_t)(slash - request->name))
                  : job->owner.uid == call->caller.uid;
        if (owner_matches && may_see(&call->caller, job) &&
            strcmp(job->name, slash ? slash + 1 : request->name) == 0)
            return job;
    }
    gradd_error error;
    const bool is_operator = caller_is_operator(&call->caller);
    if (slash && !is_operator)
        error_set(&error, GRADD_PERMISSION_DENIED,
                  "\"%.200s\" is not a job of yours, and only root and the daemon's user may name "
                  "another user's; `gradctl jobs` lists yours",
                  request->name);
    else
        error_set(&error, GRADD_NOT_FOUND,
                  "there is no job \"%.200s\"; `gradctl jobs` lists them%s", request->name,
                  is_operator && !slash ? ", and another user's is named USER/NAME" : "");
    call_fail(call, &error);
    return NULL;
}

static void on_get_job(struct call *call, const void *request) {
    struct job *job = find(call, request);
    if (!job)
        return;
    struct description description;
    describe(job, &description);
    call_respond(call, &description.info.base);
}

static void on_removed(struct waiter *waiter, const gradd_error *error, const void *data,
                       size_t size) {
    (void)error;
    (void)data;
    (void)size;
    Gradd__V1__Done done = GRADD__V1__DONE__INIT;
    call_respond(CONTAINER_OF(waiter, struct call, waiter), &done.base);
}

static void on_remove_job(struct call *call, const void *request) {
    struct job *job = find(call, request);
    char why[64];
    (void)snprintf(why, sizeof why, "was removed by user %u", call->caller.uid);
    call->waiter.done = on_removed;
    if (job && job_end(job, why, &call->waiter))
        on_removed(&call->waiter, NULL, NULL, 0);
}

const struct method method_status = {METHOD_STATUS, &gradd__v1__status_request__descriptor,
                                     .on_message = on_status};
const struct method method_list_jobs = {METHOD_LIST_JOBS, &gradd__v1__list_jobs_request__descriptor,
                                        .on_message = on_list_jobs};
const struct method method_get_job = {METHOD_GET_JOB, &gradd__v1__job_request__descriptor,
                                      .on_message = on_get_job};
const struct method method_remove_job = {METHOD_REMOVE_JOB, &gradd__v1__job_request__descriptor,
                                         .on_message = on_remove_job};
