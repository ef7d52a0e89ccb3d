/* Opening the GPU, and the memory that is shared with the trainer. */
#include "daemon/runner/device.h"

#include <string.h>

#include "daemon/runner/gpu_pass.h"
#include "daemon/runner/matrices/gpu.h"

static gradd_code find_gpu(const char *uuid, int *out, gradd_error *error) {
    int count;
    TRY(gpu_count(&count, error));
    for (*out = 0; *out < count; ++*out) {
        struct gpu_info info;
        if (gpu_describe(*out, &info, NULL) == GRADD_OK && strcmp(info.uuid, uuid) == 0)
            return GRADD_OK;
    }
    return FAIL(error, GRADD_UNIMPLEMENTED,
                "the job's runner does not see %s; check who may open /dev/nvidia*", uuid);
}

static void close_gpu(struct device *device) {
    struct gpu *gpu = device->gpu;
    matrices_leave_gpu(device);
    gpu_table_free(gpu, &device->table);
    gpu_event_destroy(gpu, device->started);
    gpu_event_destroy(gpu, device->ended);
    gpu_stream_destroy(gpu, device->stream);
    gpu_leave(gpu);
    gpu_release(gpu);
    device->gpu = NULL;
    device->stream = NULL;
    device->started = device->ended = NULL;
}

/* The proof keeps a shared daemon from being a way to a GPU that the scheduler gave to another. */
static gradd_code check_proof(const struct device *device, int proof, gradd_error *error) {
    if (proof < 0 || !gpu_owns(device->gpu, proof))
        return FAIL(error, GRADD_PERMISSION_DENIED,
                    "the trainer has not shown that it may use %s; send an allocation on that GPU "
                    "through the job's door first",
                    gpu_info(device->gpu)->uuid);
    return GRADD_OK;
}

static gradd_code open_gpu(struct device *device, int proof, gradd_error *error) {
    const char *uuid = device->memory->control->description.gpu;
    int ordinal;
    TRY(find_gpu(uuid, &ordinal, error));
    TRY(gpu_open(ordinal, &device->gpu, error));
    gpu_enter(device->gpu);
    TRY(gpu_stream_reserve(device->gpu, &device->stream, error));
    TRY(gpu_event_reserve(device->gpu, &device->started, true, error));
    TRY(gpu_event_reserve(device->gpu, &device->ended, true, error));
    TRY(check_proof(device, proof, error));
    return gpu_check(device->gpu, error);
}

static gradd_code share_blocks(struct device *device, uint32_t index, gradd_error *error) {
    const struct extent *extent = &device->memory->control->extents[index];
    struct gpu_block *blocks = device->shared[index];
    int *fds = device->shared_fds[index];
    fds[REGION_WEIGHTS] = fds[REGION_GRADIENTS] = -1;
    gradd_code code = gpu_pass_reserve(device, error);
    if (code == GRADD_OK)
        code = matrices_reserve_on_gpu(device, index, error);
    for (enum region region = 0; region < REGION_STATE && code == GRADD_OK; region++) {
        struct gpu_block *block = &blocks[region];
        code = gpu_block_create(device->gpu, extent->span[region].size, block, &fds[region], error);
        gpu_fill(device->gpu, device->stream, block->base, 0, block->size);
    }
    gpu_stream_finish(device->gpu, device->stream);
    if (code == GRADD_OK)
        code = gpu_check(device->gpu, error);
    if (code == GRADD_OK)
        code = trainer_send(fds, error);
    for (enum region region = 0; region < REGION_STATE && code != GRADD_OK; region++) {
        cleanup_close(&fds[region]);
        gpu_block_free(device->gpu, &blocks[region]);
    }
    return code;
}

gradd_code device_add_extent(struct device *device, uint32_t index, gradd_error *error) {
    AUTO_CLOSE const int proof = trainer_take_proof();
    if (device->memory->control->extents[index].home != HOME_POOL)
        return GRADD_OK;
    const bool first = !device->gpu;
    gradd_code code = first ? open_gpu(device, proof, error) : GRADD_OK;
    if (code == GRADD_OK)
        code = share_blocks(device, index, error);
    if (code != GRADD_OK && first && device->gpu)
        close_gpu(device); /* a context takes memory, which an offloaded job would want */
    return code;
}

gradd_code device_share_extent(struct device *device, uint32_t index, gradd_error *error) {
    AUTO_CLOSE const int proof = trainer_take_proof();
    const struct extent *extents = device->memory->control->extents;
    if (extents[index].home != HOME_POOL)
        return GRADD_OK;
    uint32_t first = 0;
    while (extents[first].home != HOME_POOL)
        first++;
    if (index == first)
        TRY(check_proof(device, proof, error));
    return trainer_send(device->shared_fds[index], error);
}

static void return_weights(struct device *device, const struct slice *updated) {
    const struct tensor_record *tensor = &device->memory->control->tensors[updated->tensor];
    if (tensor->home != HOME_POOL)
        return;
    const uint64_t size = dtype_size(tensor->dtype);
    gpu_upload(device->gpu, device->stream,
               device_shared(device, updated->tensor, BUFFER_WEIGHTS) + updated->first * size,
               memory_at(device->memory, tensor, BUFFER_WEIGHTS, updated->first),
               updated->count * size);
    gpu_stream_finish(device->gpu, device->stream);
    atomic_fetch_add(&device->memory->control->heartbeat, 1);
}

gradd_code device_check(const struct device *device, gradd_error *error) {
    return device->gpu ? gpu_check(device->gpu, error) : GRADD_OK;
}

gradd_code device_return_weights(struct device *device, gradd_error *error) {
    for (uint32_t i = 0; i < device->work->on_cpu.count && device->owes_weights; i++)
        return_weights(device, device->work->on_cpu.all[i].slice);
    device->owes_weights = false;
    return device_check(device, error);
}

char *device_shared(const struct device *device, uint32_t tensor, enum buffer buffer) {
    const struct tensor_record *record = &device->memory->control->tensors[tensor];
    return device->shared[record->extent][buffer_region(buffer)].base + record->offset[buffer];
}

struct buffers device_buffers(const struct device *device, const struct slice *slice) {
    const struct tensor_record *tensor = &device->memory->control->tensors[slice->tensor];
    const struct resident_state *state = &device->segments[slice->segment];
    const uint64_t elements = device->memory->cuts.segments[slice->segment].elements;
    struct buffers buffers = {0};
    for (enum buffer buffer = BUFFER_WEIGHTS; buffer <= BUFFER_GRADIENT; buffer++)
        buffers.at[buffer] = device_shared(device, slice->tensor, buffer) +
                             buffer_offset(tensor, buffer, slice->first);
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT && state->block.base; buffer++)
        if (buffer_in(tensor->in_use, buffer) && state->layout.element_size[buffer])
            buffers.at[buffer] = state->block.base +
                                 block_offset(&state->layout, buffer, elements) +
                                 block_array_offset(&state->layout, buffer, slice->place);
    return buffers;
}
