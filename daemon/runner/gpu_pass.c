#include "daemon/runner/gpu_pass.h"

#include <string.h>

/* The table holds the pieces, and behind them the chunks' sums. */
static uint64_t sums_offset(uint64_t pieces) { return pieces * sizeof(struct cuda_piece); }

gradd_code gpu_pass_reserve(struct device *device, gradd_error *error) {
    const struct cuts *cuts = &device->memory->cuts;
    uint64_t chunks = 0;
    FOR_EACH_SLICE_BETWEEN (slice, cuts, 0, cuts->count.slices)
        chunks += slice->segment == NO_SEGMENT ? 0 : divide_up(slice->count, CHUNK_ELEMENTS);
    return gpu_table_reserve(device->gpu, &device->table,
                             sums_offset(cuts->count.slices) + chunks * sizeof(double), error);
}

void gpu_pass_load(struct device *device, const struct work *work) {
    struct cuda_piece *table = (void *)device->table.host;
    for (uint32_t i = 0; i < work->on_gpu.count; i++) {
        const struct piece *piece = &work->on_gpu.all[i];
        const struct buffers buffers = device_buffers(device, piece->slice);
        table[i] =
            (struct cuda_piece){work_update(work, piece, &buffers, 0), work_sum(piece, &buffers, 0),
                                piece->first_chunk, piece->slice->count};
    }
    gpu_upload(device->gpu, device->stream, device->table.device.base, table,
               sums_offset(work->on_gpu.count));
}

void gpu_pass_start(struct device *device, const struct work *work, enum pass_kind kind) {
    struct gpu *gpu = device->gpu;
    struct job_control *control = device->memory->control;
    const uint64_t sums = sums_offset(work->on_gpu.count);
    const struct cuda_pass pass = {
        .pieces = (void *)device->table.device.base,
        .piece_count = work->on_gpu.count,
        .chunk_count = work->on_gpu.chunk_count,
        .chunk_sums = (void *)(device->table.device.base + sums),
        .factor = control->decision.factor,
    };
    gpu_event_record(gpu, device->started, device->stream);
    if (kind == PASS_UPDATE) {
        gpu_update(gpu, device->stream, device->memory->rule,
                   (enum state_format)device->memory->config.state_format, pass);
    } else if (kind == PASS_ACCUMULATE) {
        gpu_accumulate(gpu, device->stream, pass);
    } else {
        gpu_sum_squares(gpu, device->stream, pass);
        gpu_download(gpu, device->stream, device->table.host + sums, pass.chunk_sums,
                     pass.chunk_count * sizeof(double));
    }
    gpu_event_record(gpu, device->ended, device->stream);
    control->gpu.free_bytes = gpu_free_bytes(gpu); /* here, the kernel hides what it takes */
}

gradd_code gpu_pass_finish(struct device *device, const struct work *work, enum pass_kind kind,
                           gradd_error *error) {
    gpu_stream_finish(device->gpu, device->stream);
    device->memory->control->gpu.gpu_seconds +=
        gpu_seconds_between(device->gpu, device->started, device->ended);
    TRY(gpu_check(device->gpu, error));
    const double *sums = (void *)(device->table.host + sums_offset(work->on_gpu.count));
    for (uint32_t i = 0; i < work->on_gpu.count && kind == PASS_INSPECT; i++) {
        const struct piece *piece = &work->on_gpu.all[i];
        memcpy(piece->sums, sums + piece->first_chunk,
               divide_up(piece->slice->count, CHUNK_ELEMENTS) * sizeof *sums);
    }
    return GRADD_OK;
}

gradd_code gpu_pass_keep_residuals(struct device *device, double *sum, gradd_error *error) {
    const struct memory *memory = device->memory;
    struct cuda_piece *table = (void *)device->table.host;
    struct cuda_pass pass = {.pieces = (void *)device->table.device.base};
    FOR_EACH_SLICE_BETWEEN (slice, &memory->cuts, 0, memory->cuts.count.slices) {
        if (slice->segment >= device->resident ||
            !(memory->control->team.marks[slice->tensor] & MARK_STAGED))
            continue;
        const struct buffers buffers = device_buffers(device, slice);
        table[pass.piece_count++] =
            (struct cuda_piece){{.gradient.accumulated = (const float *)buffers.at[BUFFER_STAGED]},
                                (float *)buffers.at[BUFFER_RESIDUAL],
                                pass.chunk_count,
                                slice->count};
        pass.chunk_count += divide_up(slice->count, CHUNK_ELEMENTS);
    }
    const uint64_t offset = sums_offset(pass.piece_count);
    double *sums = (void *)(device->table.host + offset);
    pass.chunk_sums = (void *)(device->table.device.base + offset);
    gpu_upload(device->gpu, device->stream, device->table.device.base, table, offset);
    gpu_accumulate(device->gpu, device->stream, pass);
    gpu_sum_squares(device->gpu, device->stream, pass);
    gpu_download(device->gpu, device->stream, sums, pass.chunk_sums,
                 pass.chunk_count * sizeof *sums);
    gpu_stream_finish(device->gpu, device->stream);
    for (uint64_t i = 0; i < pass.chunk_count; i++)
        *sum += sums[i];
    return gpu_check(device->gpu, error);
}
