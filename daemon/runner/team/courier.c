#include "daemon/runner/team/courier.h"

#include <stdio.h>
#include <string.h>

#include "common/crash.h"
#include "daemon/runner/paging/pager.h"
#include "daemon/runner/team/meeting.h"

/* A transfer may wait only for peer_timeout, so after so many deliveries the members meet, and none
 * runs far ahead of the others. */
enum { PARCEL_ELEMENTS = 1 << 18, STAGING_BYTES = 4 << 20, DELIVERIES_PER_MEETING = 4 };

static const struct tensor_record *tensor_of(const struct courier *courier,
                                             const struct parcel *parcel) {
    return &control_of(courier->team)->tensors[parcel->tensor];
}

static uint64_t size_of(const struct courier *courier, const struct parcel *parcel) {
    return parcel->buffer == BUFFER_COUNT
               ? parcel->range.count
               : buffer_offset(tensor_of(courier, parcel), parcel->buffer, parcel->range.count);
}

static gradd_code copy_on_host(struct pager *pager, char *place, char *staged, uint64_t size,
                               bool storing, gradd_error *error) {
    const bool copied =
        storing ? pager_write(pager, place, staged, size) : pager_read(pager, staged, place, size);
    return copied ? GRADD_OK : pager_settle(pager, error);
}

/* A job that stores has fetched its state to the host. */
static gradd_code copy_pooled(const struct courier *courier, const struct parcel *parcel,
                              char *staged, bool storing, gradd_error *error) {
    const struct device *device = courier->device;
    const struct memory *memory = device->memory;
    const struct tensor_record *tensor = tensor_of(courier, parcel);
    const enum buffer buffer = parcel->buffer;
    FOR_EACH_SLICE_OF_TENSOR (slice, &memory->cuts, parcel->tensor) {
        const struct range part =
            range_overlap(parcel->range, (struct range){slice->first, slice->count});
        if (!part.count)
            continue;
        const uint64_t size = buffer_offset(tensor, buffer, part.count);
        const uint64_t skipped = buffer_offset(tensor, buffer, part.first - slice->first);
        char *data = staged + buffer_offset(tensor, buffer, part.first - parcel->range.first);
        const bool on_gpu = buffer == BUFFER_WEIGHTS || slice->segment < device->resident;
        char *place = on_gpu ? device_buffers(device, slice).at[buffer] : NULL;
        if (place && storing)
            gpu_upload(device->gpu, device->stream, place + skipped, data, size);
        else if (place)
            gpu_download(device->gpu, device->stream, data, place + skipped, size);
        else if (on_gpu || slice->segment >= device->placed) /* it has no place yet */
            memory_fill(data, memory_first_pattern(memory, tensor, buffer), size);
        else
            TRY(copy_on_host(memory->pager, memory_at(memory, tensor, buffer, part.first), data,
                             size, storing, error));
    }
    gpu_stream_finish(device->gpu, device->stream);
    return gpu_check(device->gpu, error);
}

/* The sender has an array that this job lacks, which is no loss while no update has used it. */
static gradd_code discard(const struct courier *courier, const struct parcel *parcel,
                          const char *staged, uint64_t size, gradd_error *error) {
    if (!*staged && memcmp(staged, staged + 1, size - 1) == 0)
        return GRADD_OK;
    return FAIL(
        error, GRADD_INVALID_ARGUMENT,
        "the other ranks keep %s for \"%.255s\", and this one does not; give it their groups",
        buffer_name(courier->device->memory->rule, tensor_of(courier, parcel), parcel->buffer),
        control_of(courier->team)->labels[parcel->tensor].name);
}

static gradd_code copy(const struct courier *courier, const struct parcel *parcel, char *staged,
                       bool storing, gradd_error *error) {
    const struct memory *memory = courier->device->memory;
    const struct tensor_record *tensor = tensor_of(courier, parcel);
    const uint64_t size = size_of(courier, parcel);
    if (parcel->buffer == BUFFER_COUNT) {
        char *place = parcel->bytes + parcel->range.first;
        memcpy(storing ? place : staged, storing ? staged : place, size);
        return GRADD_OK;
    }
    const bool in_use = buffer_in(tensor->in_use, parcel->buffer);
    if (!in_use && storing)
        return discard(courier, parcel, staged, size, error);
    if (!in_use) {
        memory_fill(staged, memory_first_pattern(memory, tensor, parcel->buffer), size);
        return GRADD_OK;
    }
    if (tensor->home == HOME_POOL && !buffer_is_count(parcel->buffer) &&
        !buffer_stays_on_host(tensor, parcel->buffer))
        return copy_pooled(courier, parcel, staged, storing, error);
    return copy_on_host(memory->pager,
                        memory_at(memory, tensor, parcel->buffer, parcel->range.first), staged,
                        size, storing, error);
}

static gradd_code deliver(struct courier *courier, gradd_error *error) {
    struct engine *engine = courier->team->engine;
    if (engine->type->finish(engine, 0, error) != GRADD_OK)
        return team_end_exchange(courier->team, error->code, error);
    for (uint32_t i = 0; i < courier->awaited_count; i++)
        TRY(copy(courier, &courier->awaited[i], courier->staging + courier->awaited_at[i], true,
                 error));
    crash_point("delivered");
    courier->staged = courier->size = courier->count = courier->awaited_count = 0;
    return GRADD_OK;
}

static gradd_code make_way(struct courier *courier, gradd_error *error) {
    TRY(deliver(courier, error));
    if (++courier->deliveries % DELIVERIES_PER_MEETING)
        return GRADD_OK;
    TRY(team_end_exchange(courier->team, GRADD_OK, error));
    TRY(team_check_in(courier->team, TO_FORM, 0, error));
    return team_begin_exchange(courier->team, error);
}

static gradd_code post(struct courier *courier, const struct parcel *parcel, gradd_error *error) {
    const uint64_t size = size_of(courier, parcel);
    const uint64_t room = round_up(size, sizeof(double));
    if (courier->count == COURIER_PARCELS || courier->size + room > STAGING_BYTES)
        TRY(make_way(courier, error));
    courier->count++;
    courier->size += room;
    struct engine *engine = courier->team->engine;
    const uint64_t tag = engine->next_tag++;
    char *staged = courier->staging + courier->staged;
    if (parcel->from == engine->index) {
        TRY(copy(courier, parcel, staged, false, error));
        engine->type->send(engine, 0, parcel->to, tag, staged, size);
        courier->staged += room;
    } else if (parcel->to == engine->index) {
        engine->type->receive(engine, 0, parcel->from, tag, staged, size);
        courier->awaited_at[courier->awaited_count] = courier->staged;
        courier->awaited[courier->awaited_count++] = *parcel;
        courier->staged += room;
    }
    return GRADD_OK;
}

gradd_code courier_open(struct courier *courier, struct team *team, struct device *device,
                        gradd_error *error) {
    *courier = (struct courier){team, device, .staging = malloc(STAGING_BYTES)};
    if (!courier->staging)
        return FAIL_NO_MEMORY(error);
    TRY(pager_refresh(device->memory->pager, error));
    return team_begin_exchange(team, error);
}

gradd_code courier_carry(struct courier *courier, struct parcel parcel, gradd_error *error) {
    const struct range whole = parcel.range;
    for (uint64_t done = 0; done < whole.count; done += PARCEL_ELEMENTS) {
        parcel.range =
            (struct range){whole.first + done, min_u64(whole.count - done, PARCEL_ELEMENTS)};
        TRY(post(courier, &parcel, error));
    }
    return GRADD_OK;
}

gradd_code courier_close(struct courier *courier, gradd_code code, gradd_error *error) {
    struct team *team = courier->team;
    if (code == GRADD_OK && (code = deliver(courier, error)) == GRADD_OK)
        code = team_end_exchange(team, GRADD_OK, error);
    if (code != GRADD_OK && code != TEAM_REGROUPS && code != GRADD_PEER_LOST) {
        char why[800];
        (void)snprintf(why, sizeof why, "has failed: %.700s", error->message);
        member_guard(team->member, team->membership.epoch, NULL);
        member_leave(team->member, why);
        member_report_failure(team->member, team->membership.epoch, ""); /* only to wait */
        team_disband(team); /* so that nothing more is written to the staging */
    }
    free(courier->staging);
    TRY(pager_settle(courier->device->memory->pager, error));
    return code;
}
