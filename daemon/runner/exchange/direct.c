/* A bucket is a run of neighbouring slices in one segment. A kernel writes this member's term of
 * their mean, in fp32, and the engine sums that in place. The place is "reduced" itself, where the
 * member has that on the GPU, and otherwise a slot. Terms that are to be compressed are only
 * written here, and coded.c takes them on. */
#include "daemon/runner/exchange/direct.h"

#include <string.h>

#include "common/crash.h"
#include "daemon/runner/exchange/coded.h"
#include "daemon/runner/exchange/staged.h"

struct bucket {
    const struct slice *first, *end;
    uint64_t elements; /* with the padding between its slices */
    float *values;     /* on the GPU */
    float *pinned;     /* the slot's other half; null if the segment is resident */
    float *spare;      /* the other slot, on the GPU */
};

struct flight {
    struct device *device;
    struct engine *engine;
    const struct exchange *exchange;
    const struct load *load;
    bool lossy; /* then every part is coded, which saves the small ones a collective each */
    struct bucket buckets[TRANSIT_SLOTS];
    uint64_t launched;
};

static const struct load_part *part_of(const struct flight *flight, const struct slice *slice) {
    return flight->device->parts[slice->tensor];
}

/* Without residuals there is no "staged", and a shard's "reduced" has no room for the whole term.
 */
static bool is_coded(const struct flight *flight, const struct load_part *part) {
    return flight->lossy ||
           (part->carriage == CARRY_LOSSLESS && roster_all_hold_all(&flight->exchange->roster));
}

static enum buffer terms_buffer(const struct flight *flight) {
    return flight->lossy ? BUFFER_STAGED : BUFFER_REDUCED;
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

/* No collective is on the stream, so a copy from memory that is not pinned ends. */
static const float *prepare_residual(const struct flight *flight, const struct bucket *bucket,
                                     const struct slice *slice, struct pass *pass) {
    struct device *device = flight->device;
    const float decay = (float)device->memory->config.team.compression.residual_decay;
    float *spare = bucket->spare + (slice->place - bucket->first->place);
    const float *residual =
        bucket->pinned ? spare : (float *)device_buffers(device, slice).at[BUFFER_RESIDUAL];
    if (bucket->pinned)
        gpu_upload(device->gpu, device->stream, spare, on_host(flight, slice, BUFFER_RESIDUAL),
                   slice->count * sizeof(float));
    if (decay == 1)
        return residual;
    add_piece(pass, (struct gradient){residual, NULL, DTYPE_F32, decay}, spare, slice->count);
    return spare;
}

/* As on the host, a window's sum is made first. It is then divided, and added to the residual. */
static void pack(const struct flight *flight, const struct bucket *bucket) {
    struct device *device = flight->device;
    const bool sums = own_sends_sums(device->memory);
    const float members = (float)flight->engine->count;
    const float unscale = flight->load->unscales[flight->engine->index];
    struct pass first = {.pieces = transit_pieces(device, bucket->first)};
    struct pass second = {.pieces =
                              first.pieces + (TRANSIT_PIECES - 1) * (bucket->end - bucket->first)};
    for (const struct slice *slice = bucket->first; slice < bucket->end; slice++) {
        float *sum = bucket->values + (slice->place - bucket->first->place);
        struct gradient term = prepare_term(flight, bucket, slice);
        term.unscale = sums ? unscale : unscale / members;
        if (sums && (term.values || term.accumulated))
            add_piece(&first, term, sum, slice->count);
        if (sums || !term.values)
            term = (struct gradient){sum, NULL, DTYPE_F32, 1 / members};
        if (part_of(flight, slice)->staged)
            term.accumulated = prepare_residual(flight, bucket, slice, &first);
        add_piece(&second, term, sum, slice->count);
    }
    run_pass(device, first);
    run_pass(device, second);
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
        const struct slice held =
            flight->lossy ? *slice : memory_held(flight->device->memory, slice);
        memcpy(on_host(flight, &held, terms_buffer(flight)),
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
    *bucket =
        (struct bucket){first, end, end[-1].place + end[-1].count - first->place,
                        .values = (float *)device_buffers(device, first).at[terms_buffer(flight)]};
    const uint64_t size = device->transit.size / TRANSIT_SLOTS;
    const uint64_t offset = slot * size;
    bucket->spare = (float *)(device->transit.device.base + (slot + 1) % TRANSIT_SLOTS * size);
    if (!bucket->values)
        bucket->values = (float *)(device->transit.device.base + offset);
    if (first->segment >= device->resident)
        bucket->pinned = (float *)(device->transit.host + offset);
    pack(flight, bucket);
    struct range own = {0, bucket->elements};
    if (!is_coded(flight, part_of(flight, first))) {
        sum_up(flight, bucket);
        own = share_of(flight, bucket, flight->engine->index);
    }
    if (bucket->pinned)
        gpu_download(device->gpu, device->stream, bucket->pinned + own.first,
                     bucket->values + own.first, own.count * sizeof(float));
    flight->engine->type->collectives->seal(flight->engine, slot);
    crash_point("exchanging");
    return GRADD_OK;
}

static bool has_lossy(const struct load *load) {
    for (uint32_t i = 0; i < load->count; i++)
        if (load->parts[i].carriage == CARRY_LOSSY)
            return true;
    return false;
}

static gradd_code send_coded(const struct flight *flight, struct direct direct,
                             gradd_error *error) {
    struct load load = *direct.load;
    uint32_t count = 0;
    for (uint32_t i = 0; i < load.count; i++)
        count += is_coded(flight, &load.parts[i]);
    if (!count)
        return GRADD_OK;
    AUTO_FREE struct load_part *parts = calloc(count, sizeof *parts);
    if (!parts)
        return FAIL_NO_MEMORY(error);
    for (uint32_t i = 0, taken = 0; taken < count; i++)
        if (is_coded(flight, &load.parts[i]))
            parts[taken++] = load.parts[i];
    load.parts = parts;
    load.count = count;
    direct.load = &load;
    return coded_exchange(direct, terms_buffer(flight), error);
}

/* The engine's count starts from zero in each exchange. */
static void count_plain(struct direct direct) {
    direct.exchange->sent_bytes += direct.engine->bytes_sent;
    direct.exchange->dense_bytes += direct.engine->bytes_sent;
}

gradd_code direct_gradients(struct direct direct, gradd_error *error) {
    struct device *device = direct.device;
    const struct load *load = direct.load;
    const struct cuts *cuts = &device->memory->cuts;
    TRY(buckets_know_tensors(&direct.exchange->buckets, device->memory, error));
    struct flight flight = {device, direct.engine, direct.exchange, .load = load, has_lossy(load)};
    memset(device->parts, 0, cuts->count.tensors * sizeof(struct load_part *));
    for (uint32_t i = 0; i < load->count; i++)
        device->parts[load->parts[i].tensor] = &load->parts[i];
    if (load->prints)
        transit_begin_prints(device);
    const struct slice *const last = cuts->slices + cuts->count.slices;
    for (const struct slice *first = cuts->slices, *end; first < last; first = end) {
        const bool wanted = part_of(&flight, first);
        for (end = first + 1; wanted && end < last; end++)
            if (end->segment != first->segment || !part_of(&flight, end) ||
                is_coded(&flight, part_of(&flight, end)) !=
                    is_coded(&flight, part_of(&flight, first)))
                break;
        if (wanted)
            TRY(launch(&flight, first, end, error));
    }
    for (unsigned slot = 0; slot < TRANSIT_SLOTS; slot++)
        TRY(land(&flight, slot, error));
    const uint64_t *prints = load->prints ? transit_end_prints(device) : NULL;
    for (uint32_t i = 0; i < load->count && prints; i++)
        load->prints[load->parts[i].tensor] += prints[load->parts[i].tensor] + device->moves;
    count_plain(direct);
    TRY(send_coded(&flight, direct, error));
    return gpu_check(device->gpu, error);
}

gradd_code direct_trial(struct direct direct, gradd_error *error) {
    struct device *device = direct.device;
    const struct engine_collectives *collectives = direct.engine->type->collectives;
    if (has_lossy(direct.load))
        return coded_exchange(direct, NO_BUFFER, error);
    uint64_t rest = 0;
    for (const struct load_part *part = direct.load->parts;
         part < direct.load->parts + direct.load->count; part++)
        rest += part_tensor(device->memory, part)->elements - part->first;
    float *zeros = (float *)device->transit.device.base;
    for (uint32_t turn = 0; rest; turn++) {
        const uint64_t count = min_u64(rest, device->transit.size / TRANSIT_SLOTS / sizeof *zeros);
        gpu_fill(device->gpu, device->stream, zeros, 0, count * sizeof *zeros);
        if (roster_all_hold_all(&direct.exchange->roster))
            collectives->all_reduce(direct.engine, zeros, count);
        else
            collectives->reduce(direct.engine, zeros, count, turn % direct.engine->count);
        collectives->seal(direct.engine, turn % TRANSIT_SLOTS);
        TRY(direct.engine->type->finish(direct.engine, (turn + 1) % TRANSIT_SLOTS, error));
        rest -= count;
    }
    count_plain(direct);
    collectives->seal(direct.engine, 0);
    return direct.engine->type->finish(direct.engine, 0, error);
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
    count_plain(direct);
    /* The trainer takes the host's copies of these segments for the new weights. */
    return staged_carry_weights(&(struct ferry){device, .to_gpu = false}, direct.load, on_cpu,
                                false, error);
}
