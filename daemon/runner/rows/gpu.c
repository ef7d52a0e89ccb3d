#include "daemon/runner/rows/gpu.h"

#include <string.h>

#include "daemon/runner/rows/cpu.h"

enum { BATCH_PIECES = 4096, BATCH_VALUES = 192 * CHUNK_ELEMENTS };

/* One launch's worth, on the host and on the GPU. Each piece is at most a chunk. */
struct staging {
    struct cuda_piece pieces[BATCH_PIECES];
    double sums[BATCH_PIECES];
    _Alignas(256) float values[BATCH_VALUES]; /* the first chunk is for the gaps */
};

struct batch {
    struct device *device;
    enum pass_kind kind;
    struct staging *host, *gpu;
    uint32_t piece_count, value_count;
    double *sums[BATCH_PIECES]; /* where each piece's belongs */
};

gradd_code rows_reserve_on_gpu(struct device *device, const struct work *work, gradd_error *error) {
    return work->rows_on_gpu.count
               ? gpu_table_reserve(device->gpu, &device->staging, sizeof(struct staging), error)
               : GRADD_OK;
}

static void launch(struct batch *batch) {
    struct device *device = batch->device;
    struct job_control *control = device->memory->control;
    const uint32_t count = batch->piece_count;
    const struct cuda_pass pass = {batch->gpu->pieces, count, count, batch->gpu->sums,
                                   control->decision.factor};
    gpu_upload(device->gpu, device->stream, batch->gpu->pieces, batch->host->pieces,
               count * sizeof(struct cuda_piece));
    gpu_upload(device->gpu, device->stream, batch->gpu->values, batch->host->values,
               batch->value_count * sizeof(float));
    if (batch->kind == PASS_UPDATE) {
        gpu_update(device->gpu, device->stream, device->memory->rule,
                   (enum state_format)device->memory->config.state_format, pass);
    } else if (batch->kind == PASS_ACCUMULATE) {
        gpu_accumulate(device->gpu, device->stream, pass);
    } else {
        gpu_sum_squares(device->gpu, device->stream, pass);
        gpu_download(device->gpu, device->stream, batch->host->sums, pass.chunk_sums,
                     count * sizeof(double));
    }
    gpu_stream_finish(device->gpu, device->stream);
    for (uint32_t i = 0; i < count && batch->kind == PASS_INSPECT; i++)
        *batch->sums[i] = batch->host->sums[i];
    atomic_fetch_add(&control->heartbeat, 1);
    batch->piece_count = 0;
    batch->value_count = CHUNK_ELEMENTS;
}

static void add_piece(struct batch *batch, const struct work *work, enum isa isa,
                      const struct piece *piece, enum reach reach) {
    const struct buffers buffers = device_buffers(batch->device, piece->slice);
    const struct update whole = work_update(work, piece, &buffers, 0);
    struct walk walk = walk_begin(piece, reach, 0, piece->slice->count);
    for (struct stretch stretch; walk_next(&walk, &stretch);) {
        if (batch->piece_count == BATCH_PIECES || batch->value_count + stretch.count > BATCH_VALUES)
            launch(batch);
        const float *values = batch->gpu->values;
        if (!stretch.is_gap) {
            values += batch->value_count;
            walk_sum(&walk, isa, stretch, batch->host->values + batch->value_count);
            batch->value_count += round_up(stretch.count, STATE_BLOCK);
        }
        const uint32_t i = batch->piece_count++;
        batch->host->pieces[i] =
            (struct cuda_piece){whole, work_sum(piece, &buffers, stretch.first), i, stretch.count};
        aim_update(&batch->host->pieces[i].update, &whole, stretch, values);
        batch->sums[i] = piece->sums + stretch.first / CHUNK_ELEMENTS;
    }
}

void rows_run_on_gpu(struct device *device, const struct work *work, enum isa isa,
                     enum pass_kind kind) {
    const struct pieces *pieces = &work->rows_on_gpu;
    if (!pieces->count)
        return;
    struct batch batch = {
        .device = device,
        .kind = kind,
        .host = (void *)device->staging.host,
        .gpu = (void *)device->staging.device.base,
        .value_count = CHUNK_ELEMENTS,
    };
    memcpy(batch.host->values, absent_chunk, sizeof absent_chunk);
    for (const struct piece *piece = pieces->all; piece < pieces->all + pieces->count; piece++) {
        const enum reach reach = rows_reach(work, piece->part, kind);
        if (kind == PASS_INSPECT && reach == REACH_ROWS)
            rows_inspect(work, isa, piece, 0, piece->slice->count);
        else /* the kernel sums a chunk in one piece */
            add_piece(&batch, work, isa, piece, kind == PASS_INSPECT ? REACH_CHUNKS : reach);
    }
    if (batch.piece_count)
        launch(&batch);
}
