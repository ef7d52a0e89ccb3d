/* Replacing a job by a checkpoint. All that can be refused is, before the first byte changes. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "common/crash.h"
#include "daemon/runner/checkpoint/checkpoint.h"
#include "daemon/runner/checkpoint/directory.h"
#include "daemon/runner/checkpoint/input.h"
#include "daemon/runner/checkpoint/matching.h"
#include "daemon/runner/checkpoint/supply.h"
#include "daemon/runner/paging/pager.h"

static gradd_code read_record(const struct saved *saved, struct span from, char *to,
                              gradd_error *error) {
    const char *name = data_file_name(STATE_FILE);
    for (uint64_t done = 0; done < from.size; done += MIB) {
        if (!input_read(saved->files[STATE_FILE], to + done, min_u64(from.size - done, MIB),
                        from.offset + done))
            return input_unreadable(saved->path, name, error);
        atomic_fetch_add(&saved->device->memory->control->heartbeat, 1);
    }
    if (XXH3_64bits(to, from.size) != saved->manifest.record.checksum)
        return input_damaged(saved->path, name, "its record's checksum does not match", error);
    return GRADD_OK;
}

static gradd_code load_record(const struct saved *saved, struct span room, gradd_error *error) {
    if (room.size != saved->manifest.record.size)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the record of %.600s has %" PRIu64 " bytes, not %" PRIu64 "; find it again",
                    saved->path, saved->manifest.record.size, room.size);
    if (!room.size)
        return GRADD_OK;
    struct span from;
    TRY(match_record(saved, &from, error));
    const uint64_t before = room.offset % HUGE_PAGE;
    void *window;
    TRY(region_map(RUNNER_REGION_FD + REGION_STATE,
                   (struct span){room.offset - before, before + room.size}, &window, error));
    const gradd_code code = read_record(saved, from, (char *)window + before, error);
    munmap(window, before + room.size);
    return code;
}

static void start_afresh(struct memory *memory, const struct tensor_record *tensor,
                         enum buffer buffer) {
    pager_fill(memory->pager, memory_at(memory, tensor, buffer, 0),
               memory_first_pattern(memory, tensor, buffer), buffer_size(tensor, buffer));
    atomic_fetch_add(&memory->control->heartbeat, 1);
}

static void replace_thresholds(const struct saved *saved) {
    const struct memory *memory = saved->device->memory;
    for (uint32_t i = 0; i < job_tensor_count(memory->control); i++) {
        const json_t *own =
            json_object_get(json_array_get(saved->manifest.tensors, i), THRESHOLD_KEY);
        sparse_set_threshold(&memory->control->sparse[i],
                             own ? &(double){json_number_value(own)} : NULL);
    }
}

/* A residual is its author's to send, and a guest adds nothing to the mean. */
static bool is_not_its_own(const struct saved *saved, enum buffer buffer) {
    const struct memory *memory = saved->device->memory;
    if (memory->control->team.guest.is_one)
        return buffer == BUFFER_RESIDUAL || buffer_is_for_accumulation(buffer);
    return buffer == BUFFER_RESIDUAL && job_is_replica(&memory->config) &&
           saved->manifest.author.rank != memory->control->team.place.rank;
}

static gradd_code replace_buffers(const struct supply *supply, gradd_error *error) {
    const struct saved *saved = &supply->base.saved;
    struct memory *memory = saved->device->memory;
    TRY(pager_refresh(memory->pager, error));
    for (enum data_file file = 0; file < DATA_FILES; file++)
        TRY(saved_stream(saved, file, supply->base.targets[file], error));
    for (size_t i = 0; i < supply->set.count; i++) {
        const struct supplier *other = &supply->others[i];
        if (other->taken)
            TRY(saved_stream(&other->saved, STATE_FILE, other->targets[STATE_FILE], error));
    }
    for (uint32_t i = 0; i < job_tensor_count(memory->control); i++) {
        const struct tensor_record *tensor = &memory->control->tensors[i];
        for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++)
            if (buffer_is_saved(tensor, buffer) &&
                (!manifest_key(&saved->manifest, i, buffer_name(memory->rule, tensor, buffer)) ||
                 is_not_its_own(saved, buffer)))
                start_afresh(memory, tensor, buffer);
    }
    TRY(pager_settle(memory->pager, error));
    return device_check(saved->device, error);
}

static bool is_own(const struct saved *saved) {
    const struct memory *memory = saved->device->memory;
    AUTO_CLOSE const int parent = openat(saved->directory, "..", O_PATH | O_CLOEXEC);
    return parent >= 0 && directory_is(parent, memory->config.checkpoint_dir) &&
           strcmp(saved->manifest.job, memory->control->description.name) == 0;
}

static gradd_code replace_job(const struct supply *supply, struct span record, gradd_error *error) {
    const struct saved *saved = &supply->base.saved;
    const struct memory *memory = saved->device->memory;
    struct job_control *control = memory->control;
    struct progress progress = saved->manifest.progress;
    if (memory->config.loss_scale != LOSS_SCALE_DYNAMIC)
        progress.loss_scale = control->progress.loss_scale;
    progress.extent_count = control->description.extent_count;
    progress.record = record;
    progress.reached_at = calendar_seconds();
    progress.author = saved->manifest.author.rank;

    /* The fences keep the order that a successor relies on. */
    control->progress.resumable = false;
    atomic_signal_fence(memory_order_seq_cst);
    control->checkpoints.half_loaded = true;
    atomic_signal_fence(memory_order_seq_cst);
    TRY(replace_buffers(supply, error));
    if (memory->config.sparse.enabled)
        replace_thresholds(saved);
    crash_point("loading-progress");
    control->progress = progress;
    control->decision = (struct decision){0};
    control->checkpoints.saved_step = is_own(saved) ? progress.completed_steps : 0;
    atomic_signal_fence(memory_order_seq_cst);
    control->checkpoints.half_loaded = false;
    atomic_signal_fence(memory_order_seq_cst);
    control->progress.resumable = true;
    crash_point("loaded");
    return GRADD_OK;
}

static gradd_code load(struct device *device, const char *path, struct span record,
                       bool record_only, gradd_error *error) {
    AUTO_SUPPLY struct supply supply;
    struct saved *saved = &supply.base.saved;
    TRY(supply_open(&supply, device, path, error));
    if (!record_only)
        TRY(match_job(saved, error));
    TRY(saved_verify(saved, true, error));
    if (!device->memory->control->team.guest.is_one)
        TRY(load_record(saved, record, error));
    if (record_only)
        return GRADD_OK;
    if (device->resident || (device->gpu && device->placed < device->memory->cuts.count.segments))
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the job's state is not on the host; fetch it first (Place, with on_host)");
    TRY(supply_plan(&supply, error));
    crash_point("loading-verified");
    return replace_job(&supply, record, error);
}

gradd_code checkpoint_load(struct device *device, const char *path, struct span record,
                           bool record_only, gradd_error *error) {
    checkpoint_wait();
    const gradd_code code = load(device, path, record, record_only, error);
    /* This may be the repeat of a load in which an earlier runner died. */
    if (code != GRADD_OK && device->memory->control->checkpoints.half_loaded)
        return FAIL(error, GRADD_ABORTED, "a checkpoint was half loaded (%.500s)", error->message);
    return code;
}
