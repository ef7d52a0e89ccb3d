#include "daemon/jobs/residence/accounts.h"

#include <stdio.h>

#include "common/text.h"

/* State comes back only if this share of the pool is still left below the threshold. */
#define MARGIN 0.02

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

gradd_code accounts_measure(struct job *job, gradd_error *error) {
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
            const struct range elements = {slice->first, slice->count};
            block_layout_add(&layout, tensor, elements);
            sum.host += catalog_slice_bytes(tensor, elements);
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

int64_t accounts_device_room(const struct job *job, double share) {
    const struct residence *own = &job->residence;
    const struct pool *pool = &own->pool->pool;
    /* The threshold is there for the activations, so it does not apply to a quota. */
    const int64_t room =
        least((int64_t)((double)pool->capacity * share) - (int64_t)(pool->used - own->device_bytes),
              (int64_t)pool_room(pool, &job->account, 1).bytes - (int64_t)own->shared_bytes);
    const uint64_t limit = job->config.gpu.memory_limit_mb * MIB;
    return limit ? least(room, (int64_t)limit - (int64_t)own->shared_bytes) : room;
}

uint64_t accounts_keep_free(const struct job *job) {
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

struct placement_goal accounts_goal(const struct job *job, bool on_host) {
    const struct residence *own = &job->residence;
    struct placement_inputs inputs = {
        .before = own->before,
        .count = job->catalog.cuts.count.segments,
        .resident = own->resident,
        .wanted = wanted_resident(job, on_host),
        .may_offload = on_host || may_offload(job),
        .host_room = (int64_t)(job_host_room(job) + own->host_bytes),
        .device_room = accounts_device_room(job, 1),
        .comfortable_room = accounts_device_room(job, job->jobs->config->offload_threshold),
    };
    /* Otherwise the last measurement is stale, and the runner makes its own as it goes. */
    if (own->settled && !own->held) {
        const int64_t spare = (int64_t)own->free_bytes - (int64_t)accounts_keep_free(job);
        const bool hopeless = own->free_bytes <= own->free_when_full;
        inputs.comfortable_room =
            least(inputs.comfortable_room,
                  (int64_t)own->device_bytes + (hopeless ? least(spare, 0) : spare));
        inputs.margin = (int64_t)((double)own->pool->pool.capacity * MARGIN);
    }
    return placement_choose(&inputs);
}

const char *accounts_device_limit(const struct job *job) {
    const struct room room = pool_room(&job->residence.pool->pool, &job->account, 1);
    const uint64_t own = job->config.gpu.memory_limit_mb * MIB;
    return own && own <= room.bytes   ? " within gpu.memory_limit_mb"
           : room.limit == LIMIT_USER ? " within quotas.per_user_mb"
           : room.limit == LIMIT_JOB  ? " within quotas.per_job_mb"
                                      : "";
}

gradd_code accounts_no_room(const struct job *job, int64_t room, gradd_error *error) {
    const struct residence *own = &job->residence;
    const struct costs all = own->before[job->catalog.cuts.count.segments];
    char advice[256] = "pass offload=\"auto\" to let the rest go to the host";
    if (may_offload(job))
        (void)snprintf(advice, sizeof advice,
                       "the pool \"%s\" has only %s for the rest; remove a job (see `gradctl "
                       "jobs`), or raise a level's capacity_mb",
                       job->jobs->levels.hosts->level.name,
                       text_bytes(job_host_room(job) + own->host_bytes).text);
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "%s is out of memory: the job's state takes %s, and %s is left for it%s; %s",
                own->gpu, text_bytes(all.device).text, text_bytes(room > 0 ? room : 0).text,
                accounts_device_limit(job), advice);
}

gradd_code accounts_recharge(struct job *job, uint64_t *charge, uint64_t bytes,
                             gradd_error *error) {
    struct pool *pool = &job->residence.pool->pool;
    if (bytes > *charge)
        TRY(pool_charge(pool, &job->account, bytes - *charge, error));
    else
        pool_refund(pool, &job->account, *charge - bytes);
    *charge = bytes;
    return GRADD_OK;
}

gradd_code accounts_recharge_host(struct job *job, uint64_t bytes, gradd_error *error) {
    const uint64_t was = job->residence.host_bytes;
    TRY(job_charge(job, excess(bytes, was), error));
    job_refund(job, excess(was, bytes));
    job->residence.host_bytes = bytes;
    return GRADD_OK;
}

void accounts_refund_unused(struct job *job) {
    struct residence *own = &job->residence;
    const struct costs resident = own->before[own->resident];
    accounts_recharge(job, &own->device_bytes, min_u64(own->device_bytes, resident.device), NULL);
    accounts_recharge_host(
        job, min_u64(own->host_bytes, own->before[own->placed].host - resident.host), NULL);
}

void residence_release(struct job *job) {
    struct residence *own = &job->residence;
    if (own->pool)
        pool_refund(&own->pool->pool, &job->account, own->shared_bytes + own->device_bytes);
    free(own->before);
    own->before = NULL;
    own->shared_bytes = own->device_bytes = own->resident = 0;
}
