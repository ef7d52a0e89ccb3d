/* Gradients that leave during backward. */
#include "client/lib/gpu/link.h"

/* After a step that had to send most of them again, as under DDP or the user's own clipping. */
enum { PAUSE_STEPS = 32 };

static unsigned slot_count(const struct link *link) {
    return SLOTS_PER_STREAM * link->stream_count;
}

gradd_code ring_reserve(struct link *link, gradd_error *error) {
    struct ring *ring = &link->ring;
    if (ring->block.base)
        return GRADD_OK;
    TRY(gpu_event_reserve(link->gpu, &ring->loaded, false, error));
    TRY(gpu_event_reserve(link->gpu, &ring->filled, false, error));
    for (unsigned i = 0; i < slot_count(link); i++)
        TRY(gpu_event_reserve(link->gpu, &ring->drained[i], false, error));
    ring->slot_size = 0;
    FOR_EACH_SLICE_BETWEEN (slice, &link->cuts, 0, link->cuts.count.slices)
        ring->slot_size = max_u64(ring->slot_size, link_run(link, slice, GRADIENT).size);
    ring->slot_size = round_up(ring->slot_size, 256);
    TRY(gpu_block_create(link->gpu, ring->slot_size * slot_count(link), &ring->block, NULL, error));
    link->facts->ring_bytes = ring->block.size;
    return GRADD_OK;
}

void ring_free(struct link *link) {
    struct ring *ring = &link->ring;
    gpu_block_free(link->gpu, &ring->block);
    gpu_event_destroy(link->gpu, ring->loaded);
    gpu_event_destroy(link->gpu, ring->filled);
    for (unsigned i = 0; i < slot_count(link); i++)
        gpu_event_destroy(link->gpu, ring->drained[i]);
    *ring = (struct ring){0};
    link->facts->ring_bytes = 0;
}

static void send_slice(struct link *link, const struct slice *slice, const char *gradient, bool add,
                       gpu_stream stream) {
    struct gpu *gpu = link->gpu;
    struct ring *ring = &link->ring;
    const struct run run = link_run(link, slice, GRADIENT);
    gpu_stream side = link_download_stream(link, slice->segment);
    const unsigned index = ring->next;
    ring->next = index + 1 < slot_count(link) ? index + 1 : 0;
    char *slot = ring->block.base + index * ring->slot_size;
    if (add) { /* on the stream that last wrote the host's copy */
        gpu_stream_wait(gpu, side, ring->drained[index]);
        gpu_upload(gpu, side, slot, run.host, run.size);
        gpu_event_record(gpu, ring->loaded, side);
    }
    gpu_stream_wait(gpu, stream, add ? ring->loaded : ring->drained[index]);
    uint64_t *print = link_print(link, link->table.device.base, PRINT_OFFERED, slice);
    gpu_fill(gpu, stream, print, 0, sizeof *print);
    gpu_stage(gpu, stream,
              (struct cuda_staging){{gradient + run.offset, run.size, 0, print},
                                    slot,
                                    link->tensors[slice->tensor].gradient_dtype,
                                    add});
    gpu_event_record(gpu, ring->filled, stream);
    gpu_stream_wait(gpu, side, ring->filled);
    gpu_download(gpu, side, run.host, slot, run.size);
    gpu_event_record(gpu, ring->drained[index], side);
    link->slices[slice - link->cuts.slices].offered = true;
    link->facts->gradients_sent_early += run.size;
}

/* With several backward passes to a step, only the last one's gradient is worth sending. */
static bool is_worth_sending(const struct link *link, const struct link_tensor *tensor) {
    return link->placed && !link->held && !link->pause && tensor->offers >= tensor->expected_offers;
}

/* An announcement is only a hint, so a full GPU does without. */
static void await_arrival(struct link *link, uint32_t number, gpu_stream stream) {
    struct arrivals *arrivals = &link->arrivals;
    struct link_tensor *tensor = &link->tensors[number];
    if (gpu_event_reserve(link->gpu, &tensor->arrived, false, NULL) != GRADD_OK)
        return;
    if (!link->facts->pooled) {
        if (gpu_stream_reserve(link->gpu, &arrivals->stream, NULL) != GRADD_OK)
            return;
        stream = arrivals->stream;
        /* Its last slices have the ring's newest slots, and the others left before those. */
        const uint32_t slices = link->cuts.first_slice[number + 1] - link->cuts.first_slice[number];
        for (unsigned back = 1; back <= min_u64(slices, slot_count(link)); back++) {
            const unsigned slot = (link->ring.next + slot_count(link) - back) % slot_count(link);
            gpu_stream_wait(link->gpu, stream, link->ring.drained[slot]);
        }
    }
    gpu_event_record(link->gpu, tensor->arrived, stream);
    if (tensor->awaited)
        return;
    tensor->awaited = true;
    *(arrivals->count++ ? &link->tensors[arrivals->last].next_awaited : &arrivals->first) = number;
    arrivals->last = number;
}

bool link_take_arrival(struct link *link, uint32_t *number) {
    struct arrivals *arrivals = &link->arrivals;
    if (!arrivals->count || !gpu_event_done(link->gpu, link->tensors[arrivals->first].arrived))
        return false;
    struct link_tensor *tensor = &link->tensors[ *number = arrivals->first];
    tensor->awaited = false;
    arrivals->first = tensor->next_awaited;
    arrivals->count--;
    return true;
}

gradd_code link_offer(struct link *link, uint32_t number, const void *gradient, bool add,
                      gpu_stream stream, gradd_error *error) {
    struct link_tensor *tensor = link_tensor(link, number, error);
    if (!tensor)
        return GRADD_INVALID_ARGUMENT;
    if (!tensor->host[GRADIENT])
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "tensor %u has no dense gradient to offer; give the step its rows", number);
    const bool releases = link->facts->release_gradients;
    if (add && !tensor->released)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "tensor %u has no released gradient to add to; offer one without `add` first, "
                    "in a job with gpu.release_gradients",
                    number);
    if (!link_is_empty(link, number) &&
        (!gradient || (uintptr_t)gradient % tensor->element_size[GRADIENT]))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the gradient of tensor %u is null, or not aligned to its elements", number);
    tensor->offers++;
    if (!releases && !is_worth_sending(link, tensor))
        return GRADD_OK;
    FOR_EACH_SLICE_OF_TENSOR (slice, &link->cuts, number) {
        if (slice->segment < link->resident)
            continue;
        if (link_prepare_copies(link, error) != GRADD_OK || ring_reserve(link, error) != GRADD_OK) {
            TRY(link_check(link, error));
            link->pause = PAUSE_STEPS; /* out of memory, and the step can do without the ring */
            return releases ? GRADD_RESOURCE_EXHAUSTED : GRADD_OK;
        }
        send_slice(link, slice, gradient, add, stream);
    }
    tensor->released = releases;
    if (link->signals->listening && tensor->offers >= tensor->expected_offers)
        await_arrival(link, number, stream);
    return link_check(link, error);
}

void link_judge_offers(struct link *link) {
    for (uint32_t i = 0; i < link->cuts.count.tensors; i++) {
        link->tensors[i].expected_offers = link->tensors[i].offers;
        link->tensors[i].offers = 0;
    }
    if (link->pump.wasted > link->pump.kept)
        link->pause = PAUSE_STEPS;
    else if (link->pause)
        link->pause--;
}
