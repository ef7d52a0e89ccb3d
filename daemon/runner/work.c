#include "daemon/runner/work.h"

#include <errno.h>
#include <math.h>
#include <sys/mman.h>

#include "common/crash.h"
#include "daemon/runner/sparse/chunks.h"

/* In chunks: enough for the prefetchers to reach their stride, and few enough that the workers
 * finish together. */
enum { LEAST_CLAIM = 64 };

/* The control file is sparse. Before Linux 5.14, which says EINVAL, pages come on first use. */
static bool take_pages(void *start, uint64_t size) {
    const uintptr_t offset = (uintptr_t)start % (uintptr_t)sysconf(_SC_PAGESIZE);
    return madvise((char *)start - offset, offset + size, MADV_POPULATE_WRITE) == 0 ||
           errno == EINVAL;
}

gradd_code work_reserve(struct work *work, gradd_error *error) {
    const struct cuts *cuts = &work->memory->cuts;
    uint64_t chunks = 0;
    FOR_EACH_SLICE_BETWEEN (slice, cuts, 0, cuts->count.slices)
        chunks += divide_up(slice->count, CHUNK_ELEMENTS);
    struct commit *commit = &work->memory->control->commit;
    const uint64_t claims = min_u64(divide_up(chunks, LEAST_CLAIM), MAX_CLAIMS);
    if (!take_pages(commit->counts, cuts->count.tensors * sizeof *commit->counts) ||
        !take_pages(commit->journals, claims * sizeof *commit->journals) ||
        !resize(&work->parts, cuts->count.tensors, sizeof *work->parts) ||
        !resize(&work->load_parts, cuts->count.tensors, sizeof *work->load_parts) ||
        !resize(&work->held, cuts->count.slices, sizeof *work->held) ||
        !resize(&work->on_cpu.all, cuts->count.slices, sizeof(struct piece)) ||
        !resize(&work->on_gpu.all, cuts->count.slices, sizeof(struct piece)) ||
        !resize(&work->rows_on_gpu.all, cuts->count.slices, sizeof(struct piece)) ||
        !resize(&work->chunk_sums, chunks, sizeof *work->chunk_sums))
        return FAIL_NO_MEMORY(error);
    if ((work->memory->config.sparse.enabled || rule_is_none(work->memory->rule)) &&
        (!take_pages(work->memory->control->sparse,
                     cuts->count.tensors * sizeof(struct sparse_entry)) ||
         !resize(&work->sifted, chunks, sizeof *work->sifted)))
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

static void write_count(const struct memory *memory, const struct tensor_record *tensor,
                        enum buffer buffer, uint64_t count) {
    double *stored = memory_at(memory, tensor, buffer, 0);
    if (stored)
        *stored = (double)count;
}

gradd_code work_save_counts(const struct work *work, gradd_error *error) {
    const struct memory *memory = work->memory;
    struct job_control *control = memory->control;
    for (uint32_t i = 0; i < memory->cuts.count.tensors; i++) {
        struct tensor_counts counts = {0};
        if (control->progress.accumulated_steps)
            TRY(read_count(memory, i, BUFFER_ACCUMULATED, &counts.accumulated, error));
        else /* a window starts empty, whatever was loaded */
            write_count(memory, &control->tensors[i], BUFFER_ACCUMULATED, 0);
        if ((control->marks[i] | control->team.marks[i]) & MARK_READY || counts.accumulated)
            TRY(read_count(memory, i, BUFFER_STEP, &counts.step, error));
        control->commit.counts[i] = counts;
    }
    return GRADD_OK;
}

static void add_pieces(struct work *work, const struct part *part, uint32_t tensor,
                       uint32_t resident) {
    const struct cuts *cuts = &work->memory->cuts;
    FOR_EACH_SLICE_OF_TENSOR (whole, cuts, tensor) {
        const struct slice *slice = whole;
        if (part->reduced) {
            work->held[whole - cuts->slices] = memory_held(work->memory, whole);
            slice = &work->held[whole - cuts->slices];
        }
        if (!slice->count)
            continue;
        struct pieces *on_gpu = part->as_rows ? &work->rows_on_gpu : &work->on_gpu;
        struct pieces *list = slice->segment < resident ? on_gpu : &work->on_cpu;
        double *sums = work->chunk_sums + work->chunk_count;
        list->all[list->count++] = (struct piece){part, slice, list->chunk_count, sums};
        list->chunk_count += divide_up(slice->count, CHUNK_ELEMENTS);
        work->chunk_count += divide_up(slice->count, CHUNK_ELEMENTS);
    }
}

void work_gather(struct work *work, uint32_t resident) {
    const struct job_control *control = work->memory->control;
    work->part_count = 0;
    work->chunk_count = 0;
    work->rows_on_gpu = (struct pieces){.all = work->rows_on_gpu.all};
    work->on_cpu = (struct pieces){.all = work->on_cpu.all};
    work->on_gpu = (struct pieces){.all = work->on_gpu.all};
    for (uint32_t i = 0; i < work->memory->cuts.count.tensors; i++) {
        const struct tensor_counts counts = control->commit.counts[i];
        struct part part = {&control->tensors[i], counts.step, counts.accumulated,
                            control->marks[i] & MARK_READY,
                            .as_rows = control->marks[i] & MARK_ROWS};
        part.reduced =
            buffer_in(part.tensor->in_use, BUFFER_REDUCED) && control->team.marks[i] & MARK_READY;
        if (!part.ready && !part.accumulated && !part.reduced)
            continue;
        part.sifted =
            work->sifted && buffer_in(part.tensor->in_use, BUFFER_RESIDUAL) && !part.as_rows;
        part.first_chunk = work->chunk_count;
        work->parts[work->part_count] = part;
        add_pieces(work, &work->parts[work->part_count++], i, resident);
    }
    work->claim_chunks = max_u64(LEAST_CLAIM, divide_up(work->on_cpu.chunk_count, MAX_CLAIMS));
}

void work_finish(const struct work *work, enum step_action action) {
    const struct memory *memory = work->memory;
    for (const struct part *part = work->parts; part < work->parts + work->part_count; part++) {
        write_count(memory, part->tensor, BUFFER_ACCUMULATED,
                    action == STEP_ACCUMULATE ? part->accumulated + part->ready : 0);
        crash_point("counting");
        /* Only updates of state count, so that SGD knows the first step of a late momentum. */
        if (action == STEP_UPDATE &&
            memory->rule->slots_needed(memory->control->groups[part->tensor->group].value))
            write_count(memory, part->tensor, BUFFER_STEP, part->step + 1);
    }
}

static void *at(const struct piece *piece, const struct buffers *buffers, enum buffer buffer,
                uint64_t element) {
    char *start = buffers->at[buffer];
    return start ? start + buffer_offset(piece->part->tensor, buffer, element) : NULL;
}

/* A window's last gradient is added to the sum as it is read, and never stored: that saves a pass,
 * and leaves the sum untouched until the step is decided. */
struct gradient work_gradient(const struct work *work, const struct piece *piece,
                              const struct buffers *buffers, uint64_t element) {
    const struct part *part = piece->part;
    if (part->reduced)
        return (struct gradient){.accumulated = at(piece, buffers, BUFFER_REDUCED, element)};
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
    /* Replicas of a slice must round alike, wherever each has it among its tensors. */
    const uint32_t number = job_has_slices(&work->memory->config)
                                ? control->slices[piece->slice->tensor].number
                                : piece->slice->tensor;
    struct update update = {
        .weights = at(piece, buffers, BUFFER_WEIGHTS, element),
        .master = at(piece, buffers, BUFFER_MASTER, element),
        .dtype = tensor->dtype,
        .format = tensor->state,
        .noise_key = kernel_noise_key(work->memory->config.rounding_seed, work->update, number),
        .first = piece->slice->first + element,
        .gradient = work_gradient(work, piece, buffers, element),
        .factor = control->decision.factor,
        .coefficients = rule_prepare(work->memory->rule, &control->groups[tensor->group],
                                     piece->part->step + 1),
    };
    for (unsigned slot = 0; slot < RULE_MAX_SLOTS; slot++) {
        update.slots[slot] = at(piece, buffers, BUFFER_SLOT + slot, element);
        update.scales[slot] = at(piece, buffers, BUFFER_SCALES + slot, element);
    }
    return update;
}

float *work_sum(const struct piece *piece, const struct buffers *buffers, uint64_t element) {
    return piece->part->ready ? at(piece, buffers, BUFFER_ACCUMULATOR, element) : NULL;
}
