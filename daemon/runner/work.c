#include "daemon/runner/work.h"

#include <math.h>

static bool resize(void *array, uint64_t count, size_t size) {
    void *resized = reallocarray(*(void **)array, count + 1, size);
    if (resized)
        *(void **)array = resized;
    return resized != NULL;
}

gradd_code work_reserve(struct work *work, gradd_error *error) {
    const struct cuts *cuts = &work->memory->cuts;
    uint64_t chunks = 0;
    FOR_EACH_SLICE_BETWEEN (slice, cuts, 0, cuts->count.slices)
        chunks += divide_up(slice->count, CHUNK_ELEMENTS);
    if (!resize(&work->parts, cuts->count.tensors, sizeof *work->parts) ||
        !resize(&work->on_cpu.all, cuts->count.slices, sizeof(struct piece)) ||
        !resize(&work->on_gpu.all, cuts->count.slices, sizeof(struct piece)) ||
        !resize(&work->chunk_sums, chunks, sizeof *work->chunk_sums))
        return FAIL_NO_MEMORY(error);
    return GRADD_OK;
}

static gradd_code read_count(const struct memory *memory, uint32_t index, enum buffer buffer,
                             uint64_t *out, gradd_error *error) {
    const volatile double *stored = memory_at(memory, &memory->control->tensors[index], buffer, 0);
    const double count = stored ? *stored : 0;
    if (!(count >= 0 && count < (double)MAX_STEPS) || count != floor(count))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the %s count of \"%s\" is %g, not a whole number from 0; load a valid state",
                    buffer == BUFFER_STEP ? "step" : "accumulated",
                    memory->control->labels[index].name, count);
    *out = (uint64_t)count;
    return GRADD_OK;
}

static void write_count(const struct memory *memory, const struct part *part, enum buffer buffer,
                        uint64_t count) {
    double *stored = memory_at(memory, part->tensor, buffer, 0);
    if (stored)
        *stored = (double)count;
}

static void add_pieces(struct work *work, const struct part *part, uint32_t tensor,
                       uint32_t resident) {
    FOR_EACH_SLICE_OF_TENSOR (slice, &work->memory->cuts, tensor) {
        struct pieces *list = slice->segment < resident ? &work->on_gpu : &work->on_cpu;
        double *sums = work->chunk_sums + work->on_cpu.chunk_count + work->on_gpu.chunk_count;
        list->all[list->count++] = (struct piece){part, slice, list->chunk_count, sums};
        list->chunk_count += divide_up(slice->count, CHUNK_ELEMENTS);
    }
}

gradd_code work_gather(struct work *work, uint32_t resident, gradd_error *error) {
    const struct job_control *control = work->memory->control;
    work->part_count = 0;
    work->on_cpu = (struct pieces){.all = work->on_cpu.all};
    work->on_gpu = (struct pieces){.all = work->on_gpu.all};
    for (uint32_t i = 0; i < work->memory->cuts.count.tensors; i++) {
        struct part part = {&control->tensors[i], .ready = control->marks[i] & MARK_READY};
        if (control->progress.accumulated_steps)
            TRY(read_count(work->memory, i, BUFFER_ACCUMULATED, &part.accumulated, error));
        else /* a window starts empty, whatever was loaded */
            write_count(work->memory, &part, BUFFER_ACCUMULATED, 0);
        if (!part.ready && !part.accumulated)
            continue;
        TRY(read_count(work->memory, i, BUFFER_STEP, &part.step, error));
        work->parts[work->part_count] = part;
        add_pieces(work, &work->parts[work->part_count++], i, resident);
    }
    return GRADD_OK;
}

void work_finish(const struct work *work, enum step_action action) {
    const struct memory *memory = work->memory;
    for (const struct part *part = work->parts; part < work->parts + work->part_count; part++) {
        write_count(memory, part, BUFFER_ACCUMULATED,
                    action == STEP_ACCUMULATE ? part->accumulated + part->ready : 0);
        /* Only updates of state count, so that SGD knows the first step of a late momentum. */
        if (action == STEP_UPDATE &&
            memory->rule->slots_needed(memory->control->groups[part->tensor->group].value))
            write_count(memory, part, BUFFER_STEP, part->step + 1);
    }
}

static void *at(const struct piece *piece, const struct buffers *buffers, enum buffer buffer,
                uint64_t element) {
    char *start = buffers->at[buffer];
    return start ? start + element * buffer_element_size(piece->part->tensor, buffer) : NULL;
}

/* A window's last gradient is added to the sum as it is read, and never stored: that saves a pass,
 * and leaves the sum untouched until the step is decided. */
struct gradient work_gradient(const struct work *work, const struct piece *piece,
                              const struct buffers *buffers, uint64_t element) {
    const struct part *part = piece->part;
    return (struct gradient){
        .values = part->ready ? at(piece, buffers, BUFFER_GRADIENT, element) : NULL,
        .accumulated = part->accumulated ? at(piece, buffers, BUFFER_ACCUMULATOR, element) : NULL,
        .dtype = part->tensor->gradient_dtype,
        .unscale = work->unscale,
    };
}

struct update work_update(const struct work *work, const struct piece *piece,
                          const struct buffers *buffers, uint64_t element) {
    const struct job_control *control = work->memory->control;
    const struct tensor_record *tensor = piece->part->tensor;
    struct update update = {
        .weights = at(piece, buffers, BUFFER_WEIGHTS, element),
        .master = at(piece, buffers, BUFFER_MASTER, element),
        .dtype = tensor->dtype,
        .gradient = work_gradient(work, piece, buffers, element),
        .factor = control->decision.factor,
        .coefficients = rule_prepare(work->memory->rule, &control->groups[tensor->group],
                                     piece->part->step + 1),
    };
    for (unsigned slot = 0; slot < RULE_MAX_SLOTS; slot++)
        update.slots[slot] = at(piece, buffers, BUFFER_SLOT + slot, element);
    return update;
}

float *work_sum(const struct piece *piece, const struct buffers *buffers, uint64_t element) {
    return piece->part->ready ? at(piece, buffers, BUFFER_ACCUMULATOR, element) : NULL;
}
