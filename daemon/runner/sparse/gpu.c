#include "daemon/runner/sparse/gpu.h"

#include <string.h>

#include "daemon/runner/sparse/chunks.h"

/* What is kept of so many chunks, 16 MiB, can stay in the GPU's cache until the update reads it. */
enum { BATCH_CHUNKS = 1024 };

/* One launch's worth, on the host and on the GPU. */
struct staging {
    struct cuda_sifted sifted[BATCH_CHUNKS];
    struct cuda_piece updates[BATCH_CHUNKS];
    struct cuda_measures measures[BATCH_CHUNKS];
    _Alignas(256) float kept[];
};

struct batch {
    struct device *device;
    const struct work *work;
    enum pass_kind kind;
    struct staging *host, *gpu;
    uint32_t piece_count, chunk_count;
    struct origin {
        const struct piece *piece;
        uint64_t element;
    } origins[BATCH_CHUNKS]; /* by chunk */
};

gradd_code sifted_reserve_on_gpu(struct device *device, const struct work *work,
                                 gradd_error *error) {
    const uint64_t chunks = work->sifted ? min_u64(work->on_gpu.chunk_count, BATCH_CHUNKS) : 0;
    const uint64_t size = sizeof(struct staging) + chunks * CHUNK_ELEMENTS * sizeof(float);
    return chunks ? gpu_table_reserve(device->gpu, &device->staging, size, error) : GRADD_OK;
}

static void take_measures(const struct batch *batch) {
    for (uint32_t i = 0; i < batch->chunk_count; i++) {
        const struct cuda_measures *measures = &batch->host->measures[i];
        const struct origin origin = batch->origins[i];
        struct sifted_chunk *found = sifted_chunk_at(batch->work, origin.piece, origin.element);
        found->moments = measures->moments;
        found->kept_squares = measures->kept_squares;
        found->left_squares = measures->left_squares;
        if (batch->kind != PASS_INSPECT)
            continue;
        struct sparse_mask mask = {0};
        memcpy(mask.words, measures->mask, sizeof mask.words);
        for (size_t w = 0; w < COUNT_OF(mask.words); w++)
            mask.kept += __builtin_popcountll(mask.words[w]);
        sifted_note_mask(batch->work, origin.piece, origin.element, &mask);
    }
}

static gradd_code launch(struct batch *batch, gradd_error *error) {
    struct gpu *gpu = batch->device->gpu;
    gpu_stream stream = batch->device->stream;
    const struct memory *memory = batch->device->memory;
    const struct cuda_sifting sifting = {batch->gpu->sifted, batch->piece_count, batch->chunk_count,
                                         batch->gpu->measures, batch->gpu->kept};
    gpu_upload(gpu, stream, batch->gpu->sifted, batch->host->sifted,
               batch->piece_count * sizeof(struct cuda_sifted));
    if (batch->kind == PASS_UPDATE) {
        gpu_upload(gpu, stream, batch->gpu->updates, batch->host->updates,
                   batch->piece_count * sizeof(struct cuda_piece));
        gpu_sift_split(gpu, stream, sifting);
        gpu_update(gpu, stream, memory->rule, (enum state_format)memory->config.state_format,
                   (struct cuda_pass){batch->gpu->updates, batch->piece_count, batch->chunk_count,
                                      NULL, memory->control->decision.clip});
    } else {
        gpu_sift_measure(gpu, stream, sifting);
        gpu_download(gpu, stream, batch->host->measures, batch->gpu->measures,
                     batch->chunk_count * sizeof(struct cuda_measures));
    }
    gpu_stream_finish(gpu, stream);
    TRY(gpu_check(gpu, error));
    if (batch->kind != PASS_UPDATE)
        take_measures(batch);
    atomic_fetch_add(&memory->control->heartbeat, 1);
    batch->piece_count = batch->chunk_count = 0;
    return GRADD_OK;
}

/* Adds as much of the piece, from `first` on, as the batch has room for. Returns where it stopped.
 */
static uint64_t add(struct batch *batch, const struct piece *piece, uint64_t first) {
    const struct buffers buffers = device_buffers(batch->device, piece->slice);
    const struct sparse_ledger *ledger = sifted_ledger(batch->work, piece->part);
    const uint64_t place = batch->chunk_count;
    const uint64_t count =
        min_u64(piece->slice->count - first, (BATCH_CHUNKS - place) * CHUNK_ELEMENTS);
    const float threshold =
        batch->kind == PASS_UPDATE && ledger->dense ? KEEP_ALL : ledger->threshold;
    struct update update = work_update(batch->work, piece, &buffers, first);
    update.gradient =
        (struct gradient){batch->gpu->kept + place * CHUNK_ELEMENTS, NULL, DTYPE_F32, 1};
    batch->host->updates[batch->piece_count] = (struct cuda_piece){update, NULL, place, count};
    batch->host->sifted[batch->piece_count++] = (struct cuda_sifted){
        sifted_source(batch->work, piece, &buffers, first), threshold, place, count};
    for (uint64_t element = first; element < first + count; element += CHUNK_ELEMENTS)
        batch->origins[batch->chunk_count++] = (struct origin){piece, element};
    return first + count;
}

gradd_code sifted_run_on_gpu(struct device *device, const struct work *work, enum pass_kind kind,
                             gradd_error *error) {
    const double started = monotonic_seconds();
    struct batch batch = {device, work, kind, (void *)device->staging.host,
                          .gpu = (void *)device->staging.device.base};
    for (uint32_t i = 0; i < work->on_gpu.count; i++) {
        const struct piece *piece = &work->on_gpu.all[i];
        for (uint64_t first = 0; first < piece->slice->count;) {
            first = add(&batch, piece, first);
            if (batch.chunk_count == BATCH_CHUNKS)
                TRY(launch(&batch, error));
        }
    }
    if (batch.chunk_count)
        TRY(launch(&batch, error));
    struct gpu_report *report = &device->memory->control->gpu;
    report->gpu_seconds += monotonic_seconds() - started;
    report->free_bytes = gpu_free_bytes(device->gpu);
    return gpu_check(device->gpu, error);
}
