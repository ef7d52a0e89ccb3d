/* When a pooled job's state must move, and the commands that move it. */
#include <string.h>

#include "common/text.h"
#include "daemon/jobs/residence/accounts.h"
#include "daemon/jobs/team.h"

bool residence_is_due(struct job *job) {
    const struct residence *own = &job->residence;
    if (own->home != HOME_POOL)
        return false;
    if (accounts_measure(job, NULL) != GRADD_OK || !own->settled)
        return true;
    /* A step always follows a Place, however other jobs come and go. */
    if (own->unstepped || own->held)
        return false;
    const struct placement_goal goal = accounts_goal(job, false);
    return goal.fits && goal.resident != own->resident;
}

static void finish_to_gpu(struct job *job, bool succeeded, const void *data, size_t size) {
    struct residence *own = &job->residence;
    uint32_t reached = 0;
    if (succeeded && size == sizeof reached)
        memcpy(&reached, data, size);
    own->current = min_u64(reached, own->goal.resident);
    own->resident = max_u64(own->resident, own->current);
    own->placed = max_u64(own->placed, own->resident);
    own->free_bytes = min_u64(job->control->gpu.free_bytes, own->pool->info.total_bytes);
    own->free_when_full = own->current < own->goal.resident ? own->free_bytes : 0;
    own->goal.resident = own->current;
    accounts_refund_unused(job);
}

static void finish_to_host(struct job *job, bool succeeded, const void *data, size_t size) {
    (void)data;
    (void)size;
    struct residence *own = &job->residence;
    if (succeeded) {
        own->resident = min_u64(own->resident, own->goal.resident);
        own->current = min_u64(own->current, own->resident);
        own->placed = job->catalog.cuts.count.segments;
    }
    accounts_refund_unused(job);
}

/* Sends the next command on the way to the goal, or else sets `settled`. */
static gradd_code advance(struct job *job, gradd_error *error) {
    struct residence *own = &job->residence;
    const uint32_t count = job->catalog.cuts.count.segments;
    const uint32_t goal = own->goal.resident;
    if (goal < own->goal.needed)
        return accounts_no_room(job, (int64_t)(own->device_bytes + own->free_bytes), error);
    const uint64_t on_host = own->before[count].host - own->before[goal].host;
    struct command command = {
        .move = {goal, own->goal.needed, accounts_keep_free(job), !own->held}};
    if (own->resident <= goal && own->current < goal) {
        TRY(accounts_recharge(job, &own->device_bytes, own->before[goal].device, error));
        command.kind = COMMAND_TO_GPU;
        job_send(job, &command, NULL, finish_to_gpu, &own->own);
    } else if (own->resident > goal || own->placed < count || own->host_bytes < on_host) {
        TRY(accounts_recharge_host(job, max_u64(own->host_bytes, on_host), error));
        command.kind = COMMAND_TO_HOST;
        job_send(job, &command, NULL, finish_to_host, &own->own);
    } else {
        own->settled = own->unstepped = true;
    }
    return GRADD_OK;
}

static void on_moved(struct waiter *waiter, const gradd_error *error, const void *data,
                     size_t size) {
    (void)data;
    (void)size;
    struct job *job = CONTAINER_OF(waiter, struct job, residence.own);
    gradd_error refusal;
    if (!error && job->fate.code != GRADD_OK)
        error = &job->fate;
    if (!error && advance(job, &refusal) != GRADD_OK)
        error = &refusal;
    if (error || job->residence.settled)
        job->residence.caller->done(job->residence.caller, error, NULL, 0);
}

gradd_code residence_place(struct job *job, bool on_host, struct waiter *waiter,
                           gradd_error *error) {
    struct residence *own = &job->residence;
    if (own->home != HOME_POOL)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the job has no tensors in a GPU's pool, so its state is always on the host");
    /* A step that is not finished has its gradients and weights where the state was. */
    if (team_is_in_step(&job->control->team))
        TRY(job_check_team(job, error));
    TRY(accounts_measure(job, error));
    const struct placement_goal goal = accounts_goal(job, on_host);
    if (on_host && goal.resident)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the job's state is read and written in the pool \"%s\", where the job would "
                    "take %s, and %s is free; remove a job, or raise the level's capacity_mb",
                    job->jobs->levels.hosts->level.name,
                    text_bytes(own->before[job->catalog.cuts.count.segments].host).text,
                    text_bytes(job_host_room(job) + own->host_bytes).text);
    if (!goal.fits)
        return accounts_no_room(job, accounts_device_room(job, 1), error);
    own->goal = goal;
    own->held = on_host;
    own->settled = false;
    own->own.done = on_moved;
    own->caller = waiter;
    job_send(job, &(struct command){.kind = COMMAND_NOTHING}, NULL, NULL, &own->own);
    return GRADD_OK;
}

double residence_share(const struct residence *own, const struct catalog *catalog) {
    const struct cuts *cuts = &catalog->cuts;
    uint64_t resident = 0;
    uint64_t all = 0;
    for (uint32_t i = 0; i < cuts->count.segments; i++) {
        all += cuts->segments[i].elements;
        resident += i < own->resident ? cuts->segments[i].elements : 0;
    }
    return all ? (double)resident / (double)all : 0;
}

void residence_observe(struct job *job, bool updated) {
    struct residence *own = &job->residence;
    if (own->home != HOME_POOL)
        return;
    const struct gpu_report report = job->control->gpu;
    own->unstepped = false;
    own->free_bytes = min_u64(report.free_bytes, own->pool->info.total_bytes);
    const double all = (double)own->before[job->catalog.cuts.count.segments].elements;
    if (updated && !own->held && all > 0)
        balance_observe(&own->balance, (double)own->before[own->resident].elements / all,
                        (double)job->config.gpu.segment_elements / all, report.gpu_seconds,
                        report.cpu_seconds);
}

bool residence_is_fetched(const struct job *job) {
    const struct residence *own = &job->residence;
    return own->home != HOME_POOL ||
           (own->settled && own->held && own->version == job->catalog.version);
}

gradd_code residence_check_on_host(const struct job *job, uint32_t tensor, enum buffer buffer,
                                   gradd_error *error) {
    const struct tensor *found = &job->catalog.tensors[tensor];
    if (found->record.home != HOME_HOST && buffer_region(buffer) != REGION_STATE)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the weights and the gradient of \"%s\" are on the GPU; copy them with CUDA",
                    found->name);
    if (found->record.home == HOME_POOL && !buffer_is_whole(buffer) && !residence_is_fetched(job))
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the state of \"%s\" may be on the GPU; fetch it first (Place, with on_host)",
                    found->name);
    return GRADD_OK;
}
