#include "daemon/runner/outer.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/crash.h"
#include "daemon/runner/gpu_pass.h"
#include "daemon/runner/paging/pager.h"
#include "daemon/runner/transit.h"
#include "kernels/outer.h"

#define FOR_EACH_TENSOR(name, memory, first, end)                                                  \
    for (const struct tensor_record *(name) = (memory)->control->tensors + (first);                \
         (name) < (memory)->control->tensors + (end); (name)++)

enum { SAMPLE_ELEMENTS = 16 };

static struct range whole(const struct tensor_record *tensor) {
    return (struct range){0, tensor->elements};
}

/* A chunk of one tensor, or its start. */
struct spot {
    const struct memory *memory;
    const struct tensor_record *tensor;
    struct range chunk;
};

static void *address_of(struct spot spot, enum buffer buffer) {
    return memory_at(spot.memory, spot.tensor, buffer, spot.chunk.first);
}

static void get(struct spot spot, enum buffer buffer, void *out) {
    if (buffer_in(spot.tensor->in_use, buffer))
        pager_read(spot.memory->pager, out, address_of(spot, buffer),
                   buffer_offset(spot.tensor, buffer, spot.chunk.count));
}

static void put(struct spot spot, enum buffer buffer, const void *values) {
    if (buffer_in(spot.tensor->in_use, buffer))
        pager_write(spot.memory->pager, address_of(spot, buffer), values,
                    buffer_offset(spot.tensor, buffer, spot.chunk.count));
    atomic_fetch_add_explicit(&spot.memory->control->heartbeat, 1, memory_order_relaxed);
}

static void get_weights(struct spot spot, float *values) {
    float master[CHUNK_ELEMENTS];
    get(spot, BUFFER_MASTER, master);
    kernel_read_masters(spot.tensor->dtype, address_of(spot, BUFFER_WEIGHTS), master, values,
                        spot.chunk.count);
}

static void put_weights(struct spot spot, const float *values) {
    float master[CHUNK_ELEMENTS];
    kernel_write_masters(spot.tensor->dtype, address_of(spot, BUFFER_WEIGHTS), master, values,
                         spot.chunk.count);
    put(spot, BUFFER_MASTER, master);
}

/* The first element last, since it says whether there are values. */
static void copy_weights(const struct memory *memory, const struct tensor_record *tensor,
                         enum buffer buffer) {
    float values[CHUNK_ELEMENTS];
    FOR_EACH_CHUNK_IN (chunk, whole(tensor)) {
        const struct spot spot = {memory, tensor, chunk};
        get_weights(spot, values);
        values[0] = chunk.first ? values[0] : NAN;
        put(spot, buffer, values);
    }
    const struct spot start = {memory, tensor, {0, min_u64(tensor->elements, 1)}};
    atomic_signal_fence(memory_order_seq_cst);
    get_weights(start, values);
    put(start, buffer, values);
}

gradd_code outer_take_anchors(struct device *device, gradd_error *error) {
    const struct memory *memory = device->memory;
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_TENSOR (tensor, memory, 0, memory->cuts.count.tensors) {
        for (enum buffer buffer = BUFFER_ANCHOR; buffer <= BUFFER_SNAPSHOT; buffer++) {
            float first = 0;
            get((struct spot){memory, tensor, {0, min_u64(tensor->elements, 1)}}, buffer, &first);
            if (!isnan(first))
                continue;
            TRY(transit_fetch_masters(device, (struct range){tensor - memory->control->tensors, 1},
                                      error));
            copy_weights(memory, tensor, buffer);
        }
        float sample[SAMPLE_ELEMENTS] = {0};
        const uint64_t places = max_u64(tensor->elements / SAMPLE_ELEMENTS, 1);
        const uint64_t first =
            memory->control->progress.completed_updates * 1000003 % places * SAMPLE_ELEMENTS;
        get((struct spot){memory, tensor, {first, min_u64(tensor->elements, SAMPLE_ELEMENTS)}},
            BUFFER_ANCHOR, sample);
        memory->anchor_prints[tensor - memory->control->tensors] =
            XXH3_64bits(sample, sizeof sample);
    }
    return pager_settle(memory->pager, error);
}

gradd_code outer_drop_anchors(const struct memory *memory, uint32_t first, uint32_t end,
                              gradd_error *error) {
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_TENSOR (tensor, memory, first, end)
        for (enum buffer buffer = BUFFER_ANCHOR; buffer <= BUFFER_SNAPSHOT; buffer++)
            put((struct spot){memory, tensor, {0, min_u64(tensor->elements, 1)}}, buffer,
                &(float){NAN});
    return pager_settle(memory->pager, error);
}

gradd_code outer_take_snapshot(struct device *device, gradd_error *error) {
    const struct memory *memory = device->memory;
    TRY(transit_fetch_masters(device, (struct range){0, memory->cuts.count.tensors}, error));
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_TENSOR (tensor, memory, 0, memory->cuts.count.tensors)
        copy_weights(memory, tensor, BUFFER_SNAPSHOT);
    return pager_settle(memory->pager, error);
}

static bool stage_chunk(const struct own *own, const struct load_part *part, struct spot spot,
                        bool weights) {
    float values[CHUNK_ELEMENTS];
    float other[CHUNK_ELEMENTS];
    const size_t count = spot.chunk.count;
    if (!weights && buffer_in(spot.tensor->in_use, BUFFER_SNAPSHOT))
        get(spot, BUFFER_SNAPSHOT, values);
    else
        get_weights(spot, values);
    if (!weights) {
        get(spot, BUFFER_ANCHOR, other);
        kernel_accumulate(own->isa, &(struct gradient){values, other, DTYPE_F32, -1}, values,
                          count);
    }
    const bool lossy = part->carriage == CARRY_LOSSY;
    if (lossy) {
        const float decay = (float)own->memory->config.team.compression.residual_decay;
        get(spot, BUFFER_RESIDUAL, other);
        kernel_accumulate(own->isa, &(struct gradient){other, NULL, DTYPE_F32, decay}, other,
                          count);
    }
    float *staged = address_of(spot, BUFFER_STAGED);
    const struct gradient term = {values, lossy ? other : NULL, DTYPE_F32, 1 / (float)own->members};
    kernel_accumulate(own->isa, &term, staged, count);
    atomic_fetch_add_explicit(&own->memory->control->heartbeat, 1, memory_order_relaxed);
    return isfinite(kernel_sum_squares(own->isa, &(struct gradient){.accumulated = staged}, count));
}

gradd_code outer_stage(struct device *device, const struct own *own, bool weights,
                       gradd_error *error) {
    const struct memory *memory = own->memory;
    const struct load_part *part = own->load->parts;
    bool finite = true;
    if (own->load->count && (weights || !memory->config.team.outer_delay))
        TRY(transit_fetch_masters(device, (struct range){part->tensor, own->load->count}, error));
    TRY(pager_refresh(memory->pager, error));
    for (; finite && part < own->load->parts + own->load->count; part += finite)
        FOR_EACH_CHUNK_IN (chunk, whole(part_tensor(memory, part)))
            finite &= stage_chunk(own, part,
                                  (struct spot){memory, part_tensor(memory, part), chunk}, weights);
    TRY(pager_settle(memory->pager, error));
    if (!finite)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "has weights in \"%.255s\" that are not finite",
                    memory->control->labels[part->tensor].name);
    return GRADD_OK;
}

gradd_code outer_adopt_mean(struct device *device, uint32_t first, uint32_t end,
                            gradd_error *error) {
    const struct memory *memory = device->memory;
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_TENSOR (tensor, memory, first, end) {
        FOR_EACH_CHUNK_IN (chunk, whole(tensor)) {
            const struct spot spot = {memory, tensor, chunk};
            put_weights(spot, address_of(spot, BUFFER_REDUCED));
            crash_point("merging");
        }
    }
    TRY(transit_return_masters(device, range_between(first, end), error));
    return pager_settle(memory->pager, error);
}

static void work_out(struct spot spot, struct outer_entry *entry) {
    const struct team_config *config = &spot.memory->config.team;
    const size_t count = spot.chunk.count;
    get(spot, BUFFER_ANCHOR, entry->anchor);
    get(spot, BUFFER_VELOCITY, entry->velocity);
    kernel_outer_update(entry->anchor, entry->velocity, address_of(spot, BUFFER_REDUCED),
                        (float)config->outer_lr, (float)config->outer_momentum, count);
    if (!buffer_in(spot.tensor->in_use, BUFFER_SNAPSHOT)) {
        memcpy(entry->weights, entry->anchor, count * sizeof(float));
        return;
    }
    /* The steps that were taken meanwhile stay, and go into the next exchange. */
    float sent[CHUNK_ELEMENTS];
    get(spot, BUFFER_SNAPSHOT, sent);
    get_weights(spot, entry->weights);
    for (size_t i = 0; i < count; i++)
        entry->weights[i] = entry->anchor[i] + (entry->weights[i] - sent[i]);
}

gradd_code outer_update(struct device *device, gradd_error *error) {
    const struct memory *memory = device->memory;
    const struct range tensors = {0, memory->control->team.merge.tensors};
    struct outer_log *log = &memory->control->outer_log;
    uint64_t number = 0;
    if (memory->config.team.outer_delay)
        TRY(transit_fetch_masters(device, tensors, error));
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_TENSOR (tensor, memory, 0, tensors.count) {
        FOR_EACH_CHUNK_IN (chunk, whole(tensor)) {
            const struct spot spot = {memory, tensor, chunk};
            struct outer_entry *entry = &log->entries[++number % 2];
            if (number < log->chunk)
                continue;
            if (number > log->chunk)
                work_out(spot, entry);
            log->chunk = number;
            put(spot, BUFFER_ANCHOR, entry->anchor);
            crash_point("merging");
            put(spot, BUFFER_VELOCITY, entry->velocity);
            put_weights(spot, entry->weights);
        }
    }
    TRY(transit_return_masters(device, tensors, error));
    return pager_settle(memory->pager, error);
}

gradd_code residuals_commit(struct device *device, enum isa isa, gradd_error *error) {
    const struct memory *memory = device->memory;
    struct job_control *control = memory->control;
    const uint32_t resident = team_steps_alone(&memory->config.team) ? 0 : device->resident;
    double squares = 0;
    if (resident)
        TRY(gpu_pass_keep_residuals(device, &squares, error));
    TRY(pager_refresh(memory->pager, error));
    FOR_EACH_SLICE_BETWEEN (slice, &memory->cuts, 0, memory->cuts.count.slices) {
        if (!(control->team.marks[slice->tensor] & MARK_STAGED) || slice->segment < resident)
            continue;
        FOR_EACH_CHUNK_IN (chunk, ((struct range){slice->first, slice->count})) {
            const struct spot spot = {memory, &control->tensors[slice->tensor], chunk};
            const struct gradient left = {.accumulated = address_of(spot, BUFFER_STAGED)};
            squares += kernel_sum_squares(isa, &left, chunk.count);
            put(spot, BUFFER_RESIDUAL, left.accumulated);
            crash_point("carrying");
        }
    }
    control->team.residual_norm = sqrt(squares);
    return pager_settle(memory->pager, error);
}
