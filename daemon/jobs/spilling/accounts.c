#include "daemon/jobs/spilling/accounts.h"

#include "daemon/jobs/shares.h"

#include <stdio.h>

#include "common/movable.h"
#include "common/text.h"
#include "daemon/jobs/gc.h"
#include "daemon/memory/figures.h"

/* More than any disk holds, and too little for a sum to overflow. */
#define MOST_BYTES (UINT64_C(1) << 56)
/* How long a job leaves a peer alone that has refused it. */
#define PEER_PATIENCE_SECONDS 300.0

static uint64_t count_extent(const struct job *job, const struct extent *extent,
                             enum region region) {
    if (!extent->tensor_count || (is_mapped(job) && region != REGION_STATE))
        return 0;
    const struct extent_records records = {
        extent, &job->catalog.tensors[extent->first_tensor].record, sizeof(struct tensor)};
    return movable_pages(records, region, NULL, NULL);
}

static uint64_t count_pages(const struct job *job, enum region region) {
    uint64_t pages = 0;
    for (uint32_t i = 0; i < job->catalog.extent_count; i++)
        pages += count_extent(job, &job->catalog.extents[i], region);
    return pages;
}

static uint64_t disk_room(const struct job *job, unsigned file, double now) {
    const struct spilling *own = &job->spilling;
    if (!own->disks[file] || now < own->avoid_until[file])
        return own->now.pages[file];
    /* A job that only waits is not made to depend on a second node. */
    if (disk_is_peer(own->disks[file]) && !job->attached)
        return own->now.pages[file];
    const uint64_t room = pool_room(&own->disks[file]->pool, &job->account, 1).bytes;
    return max_u64(own->now.pages[file], excess(room, own->fixed[file]) / PAGE_BYTES);
}

struct spill_inputs spilling_describe(const struct job *job, bool staged) {
    const struct spilling *own = &job->spilling;
    struct spill_inputs inputs = {
        .now = own->now,
        .bytes = own->bytes,
        .state_pages =
            staged ? spill_pages(&own->now) + count_extent(job, &job->catalog.staged, REGION_STATE)
                   : count_pages(job, REGION_STATE),
        .weight_pages = count_pages(job, REGION_WEIGHTS),
        .gradient_pages = count_pages(job, REGION_GRADIENTS),
        .all_out = is_mapped(job),
    };
    const double now = monotonic_seconds();
    double prices[MAX_DISKS];
    for (unsigned file = 0; file < MAX_DISKS; file++) {
        inputs.disk_room[file] = disk_room(job, file, now);
        prices[file] = own->disks[file] ? figures_price(&own->disks[file]->pool.level) : 0;
    }
    figures_order(prices, MAX_DISKS, inputs.order);
    return inputs;
}

/* Of an extent, as the catalog counts them. */
static uint64_t region_bytes(const struct job *job, const struct extent *extent,
                             enum buffer buffer) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < extent->tensor_count; i++) {
        const struct tensor_record *record = &job->catalog.tensors[extent->first_tensor + i].record;
        bytes += catalog_cost(record, record->in_use & 1U << buffer);
    }
    return bytes;
}

/* A guess at what backward takes on the CPU, and has given back by the time of the step: as much as
 * the weights. State that fills this would save a little of the disk's time, and get the trainer
 * killed. Whoever has set a limit knows better. */
static uint64_t trainers_room(const struct job *job, uint64_t coming) {
    if (job->account.host_limit || job->catalog.streamed)
        return 0;
    uint64_t bytes = coming;
    for (uint32_t i = 0; i < job->catalog.extent_count; i++)
        if (job->catalog.extents[i].home == HOME_HOST)
            bytes += region_bytes(job, &job->catalog.extents[i], BUFFER_WEIGHTS);
    return bytes;
}

struct reserve {
    uint64_t of_machine, of_cgroup;
};

/* Ranks run backward together, so all that spill need their room at once. */
static struct reserve all_trainers_room(const struct job *job, uint64_t coming) {
    const uint64_t own = trainers_room(job, coming);
    struct reserve all = {own, own};
    for (const struct job *other = job->jobs->first; own && other; other = other->next) {
        if (other == job || !other->attached || !spill_pages(&other->spilling.now))
            continue;
        const uint64_t bytes = trainers_room(other, 0);
        all.of_machine += bytes;
        all.of_cgroup += charging_is_shared(job, other) ? bytes : 0;
    }
    return all;
}

struct room spilling_find_room(const struct job *job, uint64_t coming,
                               struct spill_inputs *inputs) {
    const struct levels *levels = &job->jobs->levels;
    const struct room host = host_room(levels, &job->account, 1, coming);
    const struct room cgroup =
        charging_limit(job, (struct room){UINT64_MAX, .pool = host.pool}, coming);
    const bool cgroup_binds = cgroup.bytes < host.bytes;
    const struct room room = cgroup_binds ? cgroup : host;
    inputs->room = room.bytes;
    inputs->tight = room.tight;
    const struct reserve reserve = all_trainers_room(job, coming);
    const uint64_t of_machine =
        excess(host_machine_room(levels, &job->account, coming), reserve.of_machine);
    const uint64_t of_cgroup =
        excess(cgroup.bytes, max_u64(cgroup_binds ? room.tight : 0, reserve.of_cgroup));
    inputs->comfortable_room =
        min_u64(host_room(levels, &job->account, job->jobs->config->gc_threshold, coming).bytes,
                min_u64(of_machine, of_cgroup));
    return room;
}

void spilling_settle(struct job *job) {
    const struct spilling *own = &job->spilling;
    const struct spill_inputs inputs = {
        .bytes = own->bytes,
        .gradient_pages =
            own->now.shelved || own->goal.shelved ? count_pages(job, REGION_GRADIENTS) : 0,
    };
    host_set(&job->jobs->levels, &job->account,
             max_u64(spill_cost(&inputs, &own->now), spill_cost(&inputs, &own->goal)));
    for (unsigned file = 0; file < MAX_DISKS; file++)
        if (own->disks[file])
            pool_set(&own->disks[file]->pool, &job->account,
                     own->fixed[file] +
                         max_u64(own->now.pages[file], own->goal.pages[file]) * PAGE_BYTES);
}

void spilling_set_untaken(struct job *job, uint64_t bytes) {
    job->jobs->levels.untaken += bytes - job->spilling.untaken;
    job->spilling.untaken = bytes;
}

static bool is_declaring(const struct catalog *catalog) {
    return catalog->staged.tensor_count && catalog->staged.first_tensor == catalog->count;
}

/* The settings that would make this job need less. */
static void advise(const struct job *job, char *out, size_t size) {
    if (rule_is_none(job->catalog.rule)) /* it has none of them */
        return;
    const struct spilling *own = &job->spilling;
    struct spill_inputs inputs = spilling_describe(job, false);
    if (is_declaring(&job->catalog))
        inputs.state_pages += count_extent(job, &job->catalog.staged, REGION_STATE);
    uint64_t room = 0;
    for (unsigned file = 0; file < MAX_DISKS; file++)
        room += inputs.disk_room[file];
    char disks[160] = "";
    if (!own->file_count)
        (void)snprintf(disks, sizeof disks, "%s",
                       job->jobs->levels.disk_count
                           ? ", mend the disk level, where it has no file (see the daemon's log)"
                           : ", give the daemon a disk level");
    else if (own->loan)
        (void)snprintf(disks, sizeof disks,
                       ", take a step with no view of the state held, so that it can move");
    else if (!own->movable)
        (void)snprintf(disks, sizeof disks, ", open the job with movable_state");
    else if (room < inputs.state_pages)
        (void)snprintf(
            disks, sizeof disks, ", allow it more of the %s levels (they have %s for %s of state)",
            !job->jobs->levels.local_disk_count                                 ? "peer"
            : job->jobs->levels.local_disk_count < job->jobs->levels.disk_count ? "disk and peer"
                                                                                : "disk",
            text_bytes(room * PAGE_BYTES).text, text_bytes(inputs.state_pages * PAGE_BYTES).text);
    const bool smallest =
        job->config.state_format == STATE_INT8 || (own->movable && room && !*disks);
    (void)snprintf(out, size, "%s%s%s", disks, smallest ? "" : ", set precision.state to \"int8\"",
                   own->file_count && job->jobs->levels.local_disk_count && !is_mapped(job)
                       ? ", set memory.memory_mapping.page_size"
                       : "");
}

gradd_code spilling_refuse(struct job *job, struct room room, uint64_t cost, gradd_error *error) {
    const uint64_t held = host_held(&job->jobs->levels, &job->account);
    const uint64_t needed = excess(cost, room.bytes);
    job->spilling.shortage = (struct shortage){needed, needed, room.limit};
    char advice[256] = "";
    const struct room accounts = host_room(&job->jobs->levels, &job->account, 1, IGNORE_MACHINE);
    if (cost > accounts.bytes) /* then an emptier machine would not do */
        room = accounts;
    if (job->catalog.count || is_declaring(&job->catalog))
        advise(job, advice, sizeof advice);
    return room_refuse(room, held, excess(cost, held), advice, error);
}

uint64_t job_host_room(const struct job *job) {
    const struct levels *levels = &job->jobs->levels;
    return excess(host_room(levels, &job->account, 1, IGNORE_MACHINE).bytes,
                  host_held(levels, &job->account));
}

gradd_code job_charge(struct job *job, uint64_t bytes, gradd_error *error) {
    if (!bytes)
        return GRADD_OK;
    const struct room room =
        charging_limit(job, host_room(&job->jobs->levels, &job->account, 1, 0), 0);
    const uint64_t cost = host_held(&job->jobs->levels, &job->account) + min_u64(bytes, MOST_BYTES);
    if (cost > room.bytes)
        return spilling_refuse(job, room, cost, error);
    job->spilling.bytes += bytes;
    spilling_settle(job);
    gc_check(job->jobs);
    return GRADD_OK;
}

void job_refund(struct job *job, uint64_t bytes) {
    job->spilling.bytes -= bytes;
    spilling_settle(job);
}

static uint64_t mapped_bytes(const struct job *job, const struct extent *extent) {
    uint64_t bytes = 0;
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT && is_mapped(job); buffer++)
        if (buffer_region(buffer) != REGION_STATE)
            bytes += region_bytes(job, extent, buffer);
    return bytes;
}

/* A mapped job keeps everything in files, so it is the disks that refuse it. */
static gradd_code check_mapped(const struct job *job, const struct spill_inputs *inputs,
                               const struct spill *goal, uint64_t mapped, gradd_error *error) {
    const struct spilling *own = &job->spilling;
    const struct room room = pool_room(&own->disks[0]->pool, &job->account, 1);
    const uint64_t held = job->account.held[room.pool->number];
    const uint64_t unplaced = inputs->state_pages - spill_pages(goal);
    if (held + mapped <= room.bytes && (!unplaced || !own->movable))
        return GRADD_OK;
    const uint64_t pages = goal->pages[0] - own->now.pages[0] + unplaced;
    return room_refuse(
        room, held, mapped + pages * PAGE_BYTES,
        own->file_count > 1 ? ", put a larger disk first (weights go to the best)" : "", error);
}

gradd_code spilling_admit(struct job *job, uint64_t bytes, uint64_t *charged, gradd_error *error) {
    struct spilling *own = &job->spilling;
    const struct extent *staged = &job->catalog.staged;
    const uint64_t mapped = mapped_bytes(job, staged);
    *charged = bytes - mapped;

    own->fixed[0] += mapped;
    struct spill_inputs inputs = spilling_describe(job, true);
    own->fixed[0] -= mapped;
    inputs.bytes += *charged;
    if (!own->movable)
        inputs.state_pages = 0;
    /* The trainer frees its own copy of the weights as it moves them in. */
    const bool moves_in = staged->home == HOME_HOST && !job->catalog.streamed;
    const uint64_t coming = moves_in ? region_bytes(job, staged, BUFFER_WEIGHTS) : 0;
    const struct room room = spilling_find_room(job, coming, &inputs);
    const struct spill goal = spill_for_training(&inputs, true);
    if (is_mapped(job))
        TRY(check_mapped(job, &inputs, &goal, mapped, error));
    const uint64_t cost = spill_cost(&inputs, &goal);
    /* If its older state is to make the room, that move pays for the frames. */
    const bool shares_frames = !own->now.frames && count_pages(job, REGION_STATE) > LEAST_FRAMES;
    const uint64_t lacking = excess(cost, room.bytes);
    const uint64_t saved = min_u64(inputs.state_pages, LEAST_FRAMES) * PAGE_BYTES;
    const struct shortage shortage = {
        shares_frames && lacking ? max_u64(excess(lacking, saved), 1) : lacking,
        excess(is_mapped(job) ? cost : inputs.bytes + room.tight, room.bytes), room.limit};
    if (shortage.needed || (shortage.wished && gc_can_help(job, shortage))) {
        const gradd_code code = spilling_refuse(job, room, cost, error);
        own->shortage = shortage;
        return code;
    }
    spilling_set_untaken(
        job, own->untaken + excess(cost, host_held(&job->jobs->levels, &job->account) + coming));
    own->bytes = inputs.bytes;
    own->fixed[0] += mapped;
    own->now = own->goal = goal;
    spilling_settle(job);
    gc_check(job->jobs);
    return GRADD_OK;
}

void spilling_conclude(struct job *job, bool declared) {
    if (!declared)
        job->spilling.fixed[0] -= mapped_bytes(job, &job->catalog.staged);
    spilling_recount(job);
}

void spilling_recount(struct job *job) {
    struct spilling *own = &job->spilling;
    struct spill spill = job->control->paging.spill;
    const uint32_t failed = job->control->paging.failed_disk - 1;
    atomic_signal_fence(memory_order_seq_cst); /* so that the copy is what is checked */
    uint64_t most = 0;
    if (spill_pages(&spill) || spill.shelved)
        most =
            count_pages(job, REGION_STATE) + (spill.shelved ? count_pages(job, REGION_WEIGHTS) : 0);
    for (unsigned file = 0; file < MAX_DISKS; file++) {
        spill.pages[file] = own->disks[file] ? min_u64(spill.pages[file], most) : 0;
        most -= spill.pages[file];
    }
    spill.frames = min_u64(spill.frames, MOST_FRAMES);
    spill.shelved = spill.shelved != 0;
    own->now = own->goal = spill;
    const bool at_peer =
        failed < MAX_DISKS && own->disks[failed] && disk_is_peer(own->disks[failed]);
    const double now = monotonic_seconds();
    own->refused_by_peer = at_peer && now >= own->avoid_until[failed];
    if (failed < MAX_DISKS)
        own->avoid_until[failed] = now + (at_peer ? PEER_PATIENCE_SECONDS : gc_patience(job->jobs));
    job->control->paging.failed_disk = 0;
    spilling_settle(job);
}

gradd_code spilling_adopt(struct job *job, uint64_t bytes, gradd_error *error) {
    struct spilling *own = &job->spilling;
    const struct paging *paging = &job->control->paging;
    own->movable = paging->movable != 0;
    own->loan = (enum loan)min_u64(paging->loan, LOAN_WRITE);
    own->host_scratch = min_u64(paging->scratch[0], MOST_BYTES) / HUGE_PAGE * HUGE_PAGE;
    for (unsigned file = 0; file < MAX_DISKS; file++) {
        own->fixed[file] = min_u64(paging->scratch[1 + file], MOST_BYTES) / HUGE_PAGE * HUGE_PAGE;
        if (!own->disks[file] && (own->fixed[file] || paging->spill.pages[file]))
            return FAIL(
                error, GRADD_RESOURCE_EXHAUSTED,
                "part of it is on a disk level that this daemon lacks, or its file there did "
                "not come with it; start gradd with the levels that it had");
    }
    uint64_t mapped = 0;
    for (uint32_t i = 0; i < job->catalog.extent_count; i++)
        mapped += mapped_bytes(job, &job->catalog.extents[i]);
    own->fixed[0] += mapped;
    own->bytes = bytes - mapped + own->host_scratch;

    /* It has its memory already, so the machine's is no reason to lose it. */
    const struct room room = host_room(&job->jobs->levels, &job->account, 1, IGNORE_MACHINE);
    spilling_recount(job);
    const uint64_t cost = host_held(&job->jobs->levels, &job->account);
    /* Nor is a limit that was lowered meanwhile, unless its owner has made up the job's size. */
    if (cost <= room.bytes || (job->jobs->recovering && cost / 2 <= shares_taken_by(job)))
        return GRADD_OK;
    return room_refuse(room, 0, cost, "", error);
}

void spilling_release(struct job *job) {
    struct spilling *own = &job->spilling;
    spilling_set_untaken(job, 0);
    own->bytes = own->owed = 0;
    own->now = own->goal = (struct spill){0};
    for (unsigned file = 0; file < MAX_DISKS; file++)
        own->fixed[file] = 0;
    spilling_settle(job);
    free(own->failure);
    own->failure = NULL;
}
