#include "daemon/jobs/residence.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "daemon/jobs/job.h"
#include "daemon/log.h"

/* State comes back only if this share of the pool is still left below the threshold. */
#define MARGIN 0.02

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static bool may_offload(const struct job *job) {
    return job->config.gpu.offload != GRADD_OFFLOAD_NEVER;
}

/* ---- Accounts ---- */

/* Works the segments' costs out again if the catalog has changed. */
static gradd_code measure(struct job *job, gradd_error *error) {
    struct residence *own = &job->residence;
    const struct cuts *cuts = &job->catalog.cuts;
    if (own->before && own->version == job->catalog.version)
        return GRADD_OK;
    struct costs *before = reallocarray(own->before, cuts->count.segments + 1, sizeof *before);
    if (!before)
        return FAIL_NO_MEMORY(error);
    before[0] = (struct costs){0};
    for (uint32_t i = 0; i < cuts->count.segments; i++) {
        struct costs sum = before[i];
        struct block_layout layout = {0};
        FOR_EACH_SLICE_IN_SEGMENT (slice, cuts, i) {
            const struct tensor_record *tensor = &job->catalog.tensors[slice->tensor].record;
            block_layout_add(&layout, tensor);
            sum.host += slice->count * catalog_bytes_per_element(tensor);
            sum.elements += slice->count;
        }
        const uint64_t size = block_offset(&layout, BUFFER_COUNT, cuts->segments[i].elements);
        sum.device += round_up(size, own->pool->info.granule);
        before[i + 1] = sum;
    }
    own->before = before;
    own->version = job->catalog.version;
    own->settled = false;
    own->current = 0;
    return GRADD_OK;
}

/* What the job's segments may take of the pool, if that is to be filled to this share at most. */
static int64_t device_room(const struct job *job, double share) {
    const struct residence *own = &job->residence;
    const struct pool *pool = &own->pool->pool;
    const int64_t room =
        (int64_t)((double)pool->capacity * share) - (int64_t)(pool->used - own->device_bytes);
    const uint64_t limit = job->config.gpu.memory_limit_mb * MIB;
    return limit ? least(room, (int64_t)limit - (int64_t)own->shared_bytes) : room;
}

static uint64_t keep_free(const struct job *job) {
    const double share = 1 - job->jobs->config->offload_threshold;
    return (uint64_t)((double)job->residence.pool->info.total_bytes * share);
}

static uint32_t wanted_resident(const struct job *job, bool on_host) {
    const struct residence *own = &job->residence;
    const double share = job->config.gpu.share;
    return on_host ? 0
                   : placement_for_share(own->before, job->catalog.cuts.count.segments,
                                         share == SHARE_AUTO ? own->balance.share : share);
}

static struct placement_goal choose_goal(const struct job *job, bool on_host) {
    const struct residence *own = &job->residence;
    const struct pool *host = &job->jobs->pool;
    struct placement_inputs inputs = {
        .before = own->before,
        .count = job->catalog.cuts.count.segments,
        .resident = own->resident,
        .wanted = wanted_resident(job, on_host),
        .may_offload = on_host || may_offload(job),
        .host_room = (int64_t)(host->capacity - host->used + own->host_bytes),
        .device_room = device_room(job, 1),
        .comfortable_room = device_room(job, job->jobs->config->offload_threshold),
    };
    /* Otherwise the last measurement is stale, and the runner makes its own as it goes. */
    if (own->settled && !own->held) {
        const int64_t spare = (int64_t)own->free_bytes - (int64_t)keep_free(job);
        const bool hopeless = own->free_bytes <= own->free_when_full;
        inputs.comfortable_room =
            least(inputs.comfortable_room,
                  (int64_t)own->device_bytes + (hopeless ? least(spare, 0) : spare));
        inputs.margin = (int64_t)((double)own->pool->pool.capacity * MARGIN);
    }
    return placement_choose(&inputs);
}

static gradd_code no_room(const struct job *job, int64_t room, gradd_error *error) {
    const struct residence *own = &job->residence;
    const struct pool *host = &job->jobs->pool;
    const struct costs all = own->before[job->catalog.cuts.count.segments];
    char advice[256] = "pass offload=\"auto\" to let the rest go to the host";
    if (may_offload(job))
        (void)snprintf(advice, sizeof advice,
                       "the pool \"%s\" has only %s for the rest; remove a job (see `gradctl "
                       "jobs`), or raise a level's capacity_mb",
                       host->name, text_bytes(host->capacity - host->used + own->host_bytes).text);
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "%s is out of memory: the job's state takes %s, and %s is left for it%s; %s",
                own->gpu, text_bytes(all.device).text, text_bytes(room > 0 ? room : 0).text,
                job->config.gpu.memory_limit_mb ? " within gpu.memory_limit_mb" : "", advice);
}

/* Makes one of the job's charges `bytes`. Lowering it never fails. */
static gradd_code recharge(struct pool *pool, uint64_t *charge, uint64_t bytes,
                           gradd_error *error) {
    if (bytes > *charge)
        TRY(pool_charge(pool, bytes - *charge, error));
    else
        pool_refund(pool, *charge - bytes);
    *charge = bytes;
    return GRADD_OK;
}

static gradd_code recharge_host(struct job *job, uint64_t bytes, gradd_error *error) {
    const uint64_t was = job->residence.host_bytes;
    TRY(recharge(&job->jobs->pool, &job->residence.host_bytes, bytes, error));
    job->charged += bytes - was;
    return GRADD_OK;
}

/* Gives back what was charged for a move and is not in use after it. */
static void refund_unused(struct job *job) {
    struct residence *own = &job->residence;
    const struct costs resident = own->before[own->resident];
    recharge(&own->pool->pool, &own->device_bytes, min_u64(own->device_bytes, resident.device),
             NULL);
    recharge_host(job, min_u64(own->host_bytes, own->before[own->placed].host - resident.host),
                  NULL);
}

void residence_release(struct residence *own) {
    if (own->pool)
        pool_refund(&own->pool->pool, own->shared_bytes + own->device_bytes);
    free(own->before);
    own->before = NULL;
    own->shared_bytes = own->device_bytes = own->resident = 0;
}

/* ---- Declarations ---- */

static void note_reason(struct residence *own, const char *reason) {
    gradd_error printable;
    error_set(&printable, GRADD_OK, "%.200s", reason);
    (void)snprintf(own->offload_reason, sizeof own->offload_reason, "%.255s", printable.message);
}

bool residence_fall_back(struct job *job, const char *reason) {
    if (job->residence.home != HOME_HOST || !may_offload(job) || gpu_required_by(&job->config.gpu))
        return false;
    note_reason(&job->residence, reason);
    job->residence.pool = NULL;
    return true;
}

static gradd_code choose_first(struct job *job, struct gpu_request request, enum home *out,
                               gradd_error *error) {
    struct residence *own = &job->residence;
    struct gpus *gpus = &job->jobs->gpus;
    (void)snprintf(own->gpu, sizeof own->gpu, "%s", request.uuid);
    own->pool = gpus_lookup(gpus, request.uuid);
    own->balance = BALANCE_START;
    const char *reason = gpu_forbidden_by(&job->config.gpu);
    if (!reason && *request.offload_reason)
        reason = request.offload_reason;
    if (!reason && !own->pool)
        reason = gpus->count ? "the daemon does not see that GPU; check its CUDA_VISIBLE_DEVICES"
                             : gpus->problem.message;
    *out = reason ? HOME_TRAINER : HOME_POOL;
    if (!reason)
        note_reason(own, "");
    else if (!residence_fall_back(job, reason))
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the job must update on %s, but cannot: %.800s", request.uuid, reason);
    return GRADD_OK;
}

gradd_code residence_choose(struct job *job, struct gpu_request request, enum home *out,
                            gradd_error *error) {
    const struct residence *own = &job->residence;
    *out = *request.uuid ? own->home : HOME_HOST;
    if (!*request.uuid)
        return GRADD_OK;
    if (job->catalog.streamed)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "a job with tensors on a GPU must share memory; open it with share_memory");
    if (own->home == HOME_HOST)
        return choose_first(job, request, out, error);
    if (strcmp(own->gpu, request.uuid) != 0)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "a job has one GPU, and this one's is %s; make an optimizer for each GPU",
                    own->gpu);
    return GRADD_OK;
}

static uint64_t staged_shared_bytes(const struct job *job) {
    const struct span *span = job->catalog.staged.span;
    const uint64_t granule = job->residence.pool->info.granule;
    return round_up(span[REGION_WEIGHTS].size, granule) +
           round_up(span[REGION_GRADIENTS].size, granule);
}

static bool staged_in_pool(const struct job *job) {
    return job->catalog.staged.tensor_count && job->catalog.staged.home == HOME_POOL;
}

gradd_code residence_admit_state(struct job *job, gradd_error *error) {
    const struct residence *own = &job->residence;
    if (own->home != HOME_POOL || own->version == job->catalog.version)
        return GRADD_OK;
    TRY(measure(job, error));
    return choose_goal(job, false).fits ? GRADD_OK : no_room(job, device_room(job, 1), error);
}

gradd_code residence_admit(struct job *job, gradd_error *error) {
    struct residence *own = &job->residence;
    if (!staged_in_pool(job))
        return residence_admit_state(job, error);
    const uint64_t bytes = staged_shared_bytes(job);
    const int64_t room = device_room(job, 1) - (int64_t)own->device_bytes;
    if ((int64_t)bytes > room)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the pool \"%s\" is full: weights and gradients take %s, and %s is left%s; "
                    "pass offload=True",
                    own->pool->pool.name, text_bytes(bytes).text,
                    text_bytes(room > 0 ? room : 0).text,
                    job->config.gpu.memory_limit_mb ? " within gpu.memory_limit_mb" : "");
    TRY(measure(job, error));
    TRY(recharge(&own->pool->pool, &own->shared_bytes, own->shared_bytes + bytes, error));
    if (choose_goal(job, false).fits)
        return GRADD_OK;
    const gradd_code code = no_room(job, device_room(job, 1), error);
    residence_discard(job);
    return code;
}

void residence_discard(struct job *job) {
    struct residence *own = &job->residence;
    if (staged_in_pool(job))
        recharge(&own->pool->pool, &own->shared_bytes, own->shared_bytes - staged_shared_bytes(job),
                 NULL);
}

void residence_commit(struct job *job) {
    struct residence *own = &job->residence;
    const struct extent *extent = &job->catalog.staged;
    if (own->home != HOME_HOST || !extent->tensor_count || extent->home == HOME_HOST)
        return;
    own->home = extent->home;
    log_event("job \"%s\" of user %u is %s %s%s%s", job->name, job->owner.uid,
              own->pool ? "pooled on" : "offloaded from", own->gpu, own->pool ? "" : ": ",
              own->offload_reason);
}

/* ---- Moves ---- */

bool residence_is_due(struct job *job) {
    const struct residence *own = &job->residence;
    if (own->home != HOME_POOL)
        return false;
    if (measure(job, NULL) != GRADD_OK || !own->settled)
        return true;
    /* A step always follows a Place, however other jobs come and go. */
    if (own->unstepped || own->held)
        return false;
    const struct placement_goal goal = choose_goal(job, false);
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
    refund_unused(job);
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
    refund_unused(job);
}

/* Sends the next command on the way to the goal, or else sets `settled`. */
static gradd_code advance(struct job *job, gradd_error *error) {
    struct residence *own = &job->residence;
    const uint32_t count = job->catalog.cuts.count.segments;
    const uint32_t goal = own->goal.resident;
    if (goal < own->goal.needed)
        return no_room(job, (int64_t)(own->device_bytes + own->free_bytes), error);
    const uint64_t on_host = own->before[count].host - own->before[goal].host;
    struct command command = {.move = {goal, own->goal.needed, keep_free(job), !own->held}};
    if (own->resident <= goal && own->current < goal) {
        TRY(recharge(&own->pool->pool, &own->device_bytes, own->before[goal].device, error));
        command.kind = COMMAND_TO_GPU;
        job_send(job, &command, NULL, finish_to_gpu, &own->own);
    } else if (own->resident > goal || own->placed < count || own->host_bytes < on_host) {
        TRY(recharge_host(job, max_u64(own->host_bytes, on_host), error));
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
    TRY(measure(job, error));
    const struct placement_goal goal = choose_goal(job, on_host);
    const struct pool *host = &job->jobs->pool;
    if (on_host && goal.resident)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the job's state is read and written in the pool \"%s\", where the job would "
                    "take %s, and %s is free; remove a job, or raise the level's capacity_mb",
                    host->name, text_bytes(own->before[job->catalog.cuts.count.segments].host).text,
                    text_bytes(host->capacity - host->used + own->host_bytes).text);
    if (!goal.fits)
        return no_room(job, device_room(job, 1), error);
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

gradd_code residence_check_on_host(const struct job *job, uint32_t tensor, enum buffer buffer,
                                   gradd_error *error) {
    const struct residence *own = &job->residence;
    const struct tensor *found = &job->catalog.tensors[tensor];
    if (found->record.home != HOME_HOST && buffer_region(buffer) != REGION_STATE)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the weights and the gradient of \"%s\" are on the GPU; copy them with CUDA",
                    found->name);
    const bool fetched = own->settled && own->held && own->version == job->catalog.version;
    if (found->record.home == HOME_POOL && !buffer_is_count(buffer) && !fetched)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the state of \"%s\" may be on the GPU; fetch it first (Place, with on_host)",
                    found->name);
    return GRADD_OK;
}
