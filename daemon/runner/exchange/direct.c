/* A bucket is a run of neighbouring slices in one segment. A kernel writes this member's term of
 * their mean, in fp32, and the engine sums that in place. The place is "reduced" itself, where the
 * member has that on the GPU, and otherwise a slot. */
#include "daemon/runner/exchange/direct.h"

#include <string.h>

#include "common/crash.h"
#include "daemon/runner/exchange/staged.h"

struct bucket {
    const struct slice *first, *end;
    uint64_t elements; /* with the padding between its slices */
    float *values;     /* on the GPU */
    float *pinned;     /* the slot's other half; null if the segment is resident */
};

struct flight {
    struct device *device;
    struct engine *engine;
    const struct exchange *exchange;
    const struct load *load;
    struct bucket buckets[TRANSIT_SLOTS];
    uint64_t launched;
};

static const struct load_part *part_of(const struct flight *flight, const struct slice *slice) {
    return flight->device->parts[slice->tensor];
}

static void *on_host(const struct flight *flight, const struct slice *slice, enum buffer buffer) {
    const struct memory *memory = flight->device->memory;
    return memory_at(memory, &memory->control->tensors[slice->tensor], buffer, slice->first);
}

/* A copy that the trainer cannot change, with a fingerprint of exactly that. */
static const char *snapshot(struct device *device, const struct slice *slice, uint64_t at) {
    const struct tensor_record *tensor = &device->memory->control->tensors[slice->tensor];
    char *copy = device->snapshot.base + at * sizeof(float);
    const struct cuda_range range = {device_buffers(device, slice).at[BUFFER_GRADIENT],
                                     buffer_offset(tensor, BUFFER_GRADIENT, slice->count), 0,
                                     (uint64_t *)device->notes.device.base + slice->tensor};
    gpu_stage(device->gpu, device->stream,
              (struct cuda_staging){range, copy, tensor->gradient_dtype, false});
    return copy;
}

/* Returns what to sum, which has neither pointer if this member has nothing. */
static struct gradient prepare_term(const struct flight *flight, const struct bucket *bucket,
                                    const struct slice *slice) {
    struct device *device = flight->device;
    const struct load_part *part = part_of(flight, slice);
    const struct buffers buffers = device_buffers(device, slice);
    const uint64_t at = slice->place - bucket->first->place;
    const uint64_t size = slice->count * sizeof(float);
    struct gradient term = {.dtype =
                                device->memory->control->tensors[slice->tensor].gradient_dtype};
    if (part->ready)
        term.values =
            flight->load->prints ? snapshot(device, slice, at) : buffers.at[BUFFER_GRADIENT];
    if (part->accumulated && bucket->pinned) {
        memcpy(bucket->pinned + at, on_host(flight, slice, BUFFER_ACCUMULATOR), size);
        gpu_upload(device->gpu, device->stream, bucket->values + at, bucket->pinned + at, size);
        term.accumulated = bucket->values + at;
    } else if (part->accumulated) {
        term.accumulated = (const float *)buffers.at[BUFFER_ACCUMULATOR];
    } else if (!part->ready) {
        gpu_fill(device->gpu, device->stream, bucket->values + at, 0, size);
    }
    return term;
}

/* Pieces for gradd_accumulate, in the pinned half of `device->notes`. */
struct pass {
    struct cuda_piece *pieces;
    uint64_t count, chunks;
};

static void add_piece(struct pass *pass, struct gradient term, float *sum, uint64_t elements) {
    pass->pieces[pass->count++] =
        (struct cuda_piece){{.gradient = term}, sum, pass->chunks, elements};
    pass->chunks += divide_up(elements, CHUNK_ELEMENTS);
}

static void run_pass(struct device *device, struct pass pass) {
    char *pieces = device->notes.device.base + ((char *)pass.pieces - device->notes.host);
    gpu_upload(device->gpu, device->stream, pieces, pass.pieces, pass.count * sizeof *pass.pieces);
    gpu_accumulate(device->gpu, device->stream,
                   (struct cuda_pass){(void *)pieces, pass.count, .chunk_count = pass.chunks});
}

/* As on the host, a window's sum is made first and divided then. */
static void pack(const struct flight *flight, const struct bucket *bucket) {
    struct device *device = flight->device;
    const bool sums = device->memory->config.accumulation_steps > 1;
    const float members = (float)flight->engine->count;
    const float unscale = flight->load->unscales[flight->engine->index];
    struct pass terms = {.pieces = transit_pieces(device, bucket->first)};
    struct pass means = {.pieces = terms.pieces + (bucket->end - bucket->first)};
    for (const struct slice *slice = bucket->first; slice < bucket->end; slice++) {
        float *sum = bucket->values + (slice->place - bucket->first->place);
        struct gradient term = prepare_term(flight, bucket, slice);
        term.unscale = sums ? unscale : unscale / members;
        if (term.values || term.accumulated)
            add_piece(&terms, term, sum, slice->count);
        if (sums)
            add_piece(&means, (struct gradient){sum, NULL, DTYPE_F32, 1 / members}, sum,
                      slice->count);
    }
    run_pass(device, terms);
    run_pass(device, means);
}

static struct range held_by(const struct exchange *exchange, uint32_t member, uint32_t tensor) {
    return buckets_held(&exchange->buckets, exchange->roster.holding[member], tensor);
}

/* The bucket's elements that a member holds. They lie side by side, as its holding does. */
static struct range share_of(const struct flight *flight, const struct bucket *bucket,
                             uint32_t member) {
    uint64_t first = UINT64_MAX;
    uint64_t end = 0;
    for (const struct slice *slice = bucket->first; slice < bucket->end; slice++) {
        const struct range held = range_overlap((struct range){slice->first, slice->count},
                                                held_by(flight->exchange, member, slice->tensor));
        if (!held.count)
            continue;
        const uint64_t at = slice->place - bucket->first->place + held.first - slice->first;
        first = min_u64(first, at);
        end = at + held.count;
    }
    return range_between(first, end);
}

static void sum_up(const struct flight *flight, const struct bucket *bucket) {
    struct engine *engine = flight->engine;
    if (roster_all_hold_all(&flight->exchange->roster)) {
        engine->type->collectives->all_reduce(engine, bucket->values, bucket->elements);
        return;
    }
    for (uint32_t member = 0; member < engine->count; member++) {
        const struct range share = share_of(flight, bucket, member);
        if (share.count)
            engine->type->collectives->reduce(engine, bucket->values + share.first, share.count,
                                              member);
    }
}

static gradd_code land(struct flight *flight, unsigned slot, gradd_error *error) {
    struct bucket *bucket = &flight->buckets[slot];
    if (!bucket->first)
        return GRADD_OK;
    TRY(flight->engine->type->finish(flight->engine, slot, error));
    for (const struct slice *slice = bucket->first; slice < bucket->end && bucket->pinned;
         slice++) {
        const struct slice held = memory_held(flight->device->memory, slice);
        memcpy(on_host(flight, &held, BUFFER_REDUCED),
               bucket->pinned + (held.place - bucket->first->place), held.count * sizeof(float));
    }
    bucket->first = NULL;
    return GRADD_OK;
}

static gradd_code launch(struct flight *flight, const struct slice *first, const struct slice *end,
                         gradd_error *error) {
    struct device *device = flight->device;
    const unsigned slot = flight->launched++ % TRANSIT_SLOTS;
    TRY(land(flight, slot, error));
    struct bucket *bucket = &flight->buckets[slot];
    *bucket = (struct bucket){first, end, end[-1].place + end[-1].count - first->place,
                              .values = (float *)device_buffers(device, first).at[BUFFER_REDUCED]};
    const uint64_t offset = slot * (device->transit.size / TRANSIT_SLOTS);
    if (!bucket->values)
        bucket->values = (float *)(device->transit.device.base + offset);
    if (first->segment >= device->resident)
        bucket->pinned = (float *)(device->transit.host + offset);
    pack(flight, bucket);
    sum_up(flight, bucket);
    const struct range own = share_of(flight, bucket, flight->engine->index);
    if (bucket->pinned)
        gpu_download(device->gpu, device->stream, bucket->pinned + own.first,
                     bucket->values + own.first, own.count * sizeof(float));
    flight->engine->type->collectives->seal(flight->engine, slot);
    crash_point("exchanging");
    return GRADD_OK;
}

gradd_code direct_gradients(struct direct direct, gradd_error *error) {
    struct device *device = direct.device;
    const struct load *load = direct.load;
    const struct cuts *cuts = &device->memory->cuts;
    TRY(buckets_know_tensors(&direct.exchange->buckets, device->memory, error));
    struct flight flight = {device, direct.engine, direct.exchange, .load = load};
    memset(device->parts, 0, cuts->count.tensors * sizeof(struct load_part *));
    for (uint32_t i = 0; i < load->count; i++)
        device->parts[load->parts[i].tensor] = &load->parts[i];
    if (load->prints)
        transit_begin_prints(device);
    const struct slice *const last = cuts->slices + cuts->count.slices;
    for (const struct slice *first = cuts->slices, *end; first < last; first = end) {
        const bool wanted = part_of(&flight, first);
        for (end = first + 1; wanted && end < last; end++)
            if (end->segment != first->segment || !part_of(&flight, end))
                break;
        if (wanted)
            TRY(launch(&flight, first, end, error));
    }
    for (unsigned slot = 0; slot < TRANSIT_SLOTS; slot++)
        TRY(land(&flight, slot, error));
    const uint64_t *prints = load->prints ? transit_end_prints(device) : NULL;
    for (uint32_t i = 0; i < load->count && prints; i++)
        load->prints[load->parts[i].tensor] += prints[load->parts[i].tensor] + device->moves;
    return gpu_check(device->gpu, error);
}

/* ---- Weights ---- */

/* So that each has its own deadline. */
#define LONGEST_BROADCAST (64 * MIB)

static gradd_code broadcast(struct engine *engine, char *start, const char *end, uint32_t root,
                            gradd_error *error) {
    for (; start < end; start += LONGEST_BROADCAST) {
        engine->type->collectives->broadcast(engine, start, min_u64(end - start, LONGEST_BROADCAST),
                                             root);
        engine->type->collectives->seal(engine, 0);
        TRY(engine->type->finish(engine, 0, error));
    }
    return GRADD_OK;
}

/* Neighbours in the pool go together, with the padding between them. */
static gradd_code send_shard(struct direct direct, uint32_t member, gradd_error *error) {
    const struct tensor_record *tensors = direct.device->memory->control->tensors;
    char *start = NULL;
    char *end = NULL;
    for (uint32_t i = 0, last = 0; i < direct.load->count; i++) {
        const uint32_t tensor = direct.load->parts[i].tensor;
        const struct range held = held_by(direct.exchange, member, tensor);
        if (!held.count)
            continue;
        char *first = device_shared(direct.device, tensor, BUFFER_WEIGHTS) +
                      buffer_offset(&tensors[tensor], BUFFER_WEIGHTS, held.first);
        if (!start || tensor != last + 1 || tensors[tensor].extent != tensors[last].extent) {
            TRY(broadcast(direct.engine, start, end, member, error));
            start = first;
        }
        end = first + buffer_offset(&tensors[tensor], BUFFER_WEIGHTS, held.count);
        last = tensor;
    }
    return broadcast(direct.engine, start, end, member, error);
}

gradd_code direct_weights(struct direct direct, gradd_error *error) {
    struct device *device = direct.device;
    const struct range on_cpu =
        range_between(device->resident, device->memory->cuts.count.segments);
    TRY(buckets_know_tensors(&direct.exchange->buckets, device->memory, error));
    TRY(staged_carry_weights(&(struct ferry){device, .to_gpu = true}, direct.load, on_cpu, true,
                             error));
    for (uint32_t member = 0; member < direct.engine->count; member++)
        TRY(send_shard(direct, member, error));
    /* The trainer takes the host's copies of these segments for the new weights. */
    return staged_carry_weights(&(struct ferry){device, .to_gpu = false}, direct.load, on_cpu,
                                false, error);
}
