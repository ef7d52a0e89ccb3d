/* Moving segments' state between the host and the GPU. Each is whole in one place before the other
 * lets go of it. */
#include <string.h>

#include "daemon/runner/device.h"

static struct block_layout layout_of(const struct memory *memory, uint32_t segment) {
    struct block_layout layout = {0};
    FOR_EACH_SLICE_IN_SEGMENT (slice, &memory->cuts, segment)
        block_layout_add(&layout, &memory->control->tensors[slice->tensor],
                         (struct range){slice->first, slice->count});
    return layout;
}

enum transfer { FIRST_VALUES, UPLOAD, DOWNLOAD };

static void transfer_slice(struct device *device, const struct slice *whole, enum transfer what) {
    const struct tensor_record *tensor = &device->memory->control->tensors[whole->tensor];
    const struct slice held = memory_held(device->memory, whole);
    for (enum buffer buffer = BUFFER_MASTER; buffer < BUFFER_COUNT; buffer++) {
        const struct slice *slice = buffer_is_held(buffer) ? &held : whole;
        const struct buffers host = memory_buffers(device->memory, slice);
        const struct buffers gpu = device_buffers(device, slice);
        const uint64_t size = gpu.at[buffer] ? buffer_offset(tensor, buffer, slice->count) : 0;
        const uint32_t first = memory_first_pattern(device->memory, tensor, buffer);
        /* A Sync before the first step may have left the low bits of a mean there. */
        const bool averaged = what == FIRST_VALUES && buffer == BUFFER_MASTER &&
                              team_steps_alone(&device->memory->config.team);
        if (what == UPLOAD || averaged)
            gpu_upload(device->gpu, device->stream, gpu.at[buffer], host.at[buffer], size);
        else if (what == DOWNLOAD)
            gpu_download(device->gpu, device->stream, host.at[buffer], gpu.at[buffer], size);
        else if (first) /* a slice's padding has room for a whole pattern, but none has scales */
            gpu_fill(device->gpu, device->stream, gpu.at[buffer], first,
                     buffer < BUFFER_SCALES ? round_up(size, sizeof first) : size);
    }
}

static gradd_code finish(struct device *device, gradd_error *error) {
    gpu_stream_finish(device->gpu, device->stream);
    atomic_fetch_add(&device->memory->control->heartbeat, 1);
    return gpu_check(device->gpu, error);
}

/* A group has asked for more state since the segment's block was made. */
static void widen(struct device *device, const struct resident_state *old,
                  const struct resident_state *new, uint64_t elements) {
    for (enum buffer buffer = BUFFER_MASTER; buffer < BUFFER_COUNT; buffer++)
        gpu_copy(device->gpu, device->stream,
                 new->block.base + block_offset(&new->layout, buffer, elements),
                 old->block.base + block_offset(&old->layout, buffer, elements),
                 min_u64(block_array_offset(&old->layout, buffer, elements),
                         block_array_offset(&new->layout, buffer, elements)));
}

/* GRADD_RESOURCE_EXHAUSTED leaves the segment as it was. */
static gradd_code move_in(struct device *device, uint32_t index, uint64_t keep_free,
                          gradd_error *error) {
    struct memory *memory = device->memory;
    struct resident_state *state = &device->segments[index];
    struct resident_state new = {.layout = layout_of(memory, index)};
    if (index < device->resident && memcmp(&new.layout, &state->layout, sizeof new.layout) == 0)
        return GRADD_OK;
    const uint64_t elements = memory->cuts.segments[index].elements;
    const uint64_t size =
        round_up(block_offset(&new.layout, BUFFER_COUNT, elements), gpu_info(device->gpu)->granule);
    if (size) { /* plain SGD has no state */
        if (keep_free && gpu_free_bytes(device->gpu) + state->block.size < size + keep_free)
            return GRADD_RESOURCE_EXHAUSTED;
        TRY(gpu_block_create(device->gpu, size, &new.block, NULL, error));
        gpu_fill(device->gpu, device->stream, new.block.base, 0, size);
    }
    struct resident_state old = *state;
    *state = new;
    if (index < device->resident)
        widen(device, &old, state, elements);
    else
        FOR_EACH_SLICE_IN_SEGMENT (slice, &memory->cuts, index)
            transfer_slice(device, slice, index < device->placed ? UPLOAD : FIRST_VALUES);
    TRY(finish(device, error));
    gpu_block_free(device->gpu, &old.block);
    if (index >= device->resident && index < device->placed)
        FOR_EACH_SLICE_IN_SEGMENT (slice, &memory->cuts, index)
            memory_drop_slice(memory, slice);
    device->resident = max_u64(device->resident, index + 1);
    device->placed = max_u64(device->placed, index + 1);
    return GRADD_OK;
}

gradd_code device_move_in(struct device *device, const struct move_command *move, uint32_t *reached,
                          gradd_error *error) {
    device->moves++;
    for (*reached = 0; *reached < move->segments; ++*reached)
        if (move_in(device, *reached, *reached < move->needed ? 0 : move->keep_free, error))
            break;
    device->memory->control->gpu.free_bytes = gpu_free_bytes(device->gpu);
    return gpu_check(device->gpu, error);
}

gradd_code device_move_out(struct device *device, const struct move_command *move,
                           gradd_error *error) {
    struct memory *memory = device->memory;
    const struct cuts *cuts = &memory->cuts;
    device->moves++;
    /* All pages first, so that a host without them leaves every segment where it is. */
    for (uint32_t index = move->segments; index < cuts->count.segments; index++)
        FOR_EACH_SLICE_IN_SEGMENT (slice, cuts, index)
            TRY(memory_take_slice(memory, slice, move->for_steps, device->workers, error));
    for (; device->placed < cuts->count.segments; device->placed++)
        FOR_EACH_SLICE_IN_SEGMENT (slice, cuts, device->placed)
            memory_start_slice(memory, slice, device->workers);
    for (; device->resident > move->segments; device->resident--) {
        FOR_EACH_SLICE_IN_SEGMENT (slice, cuts, device->resident - 1)
            transfer_slice(device, slice, DOWNLOAD);
        TRY(finish(device, error));
        gpu_block_free(device->gpu, &device->segments[device->resident - 1].block);
    }
    memory->control->gpu.free_bytes = gpu_free_bytes(device->gpu); /* a skipped step won't look */
    return gpu_check(device->gpu, error);
}
