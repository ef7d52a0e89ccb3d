#include "daemon/runner/step.h"

#include <math.h>

#include "daemon/runner/decide.h"

/* Chunks that a worker claims at once: enough for the prefetchers to reach their stride, and few
 * enough that the workers finish together. */
enum { CHUNKS_PER_CLAIM = 64 };

/* A tensor's part in the step. The step's chunks are numbered through all parts, in order. */
struct part {
    const struct tensor_record *tensor;
    uint64_t first_chunk;
    uint64_t step, accumulated; /* the tensor's counts, read once */
    bool ready;
};

/* A run of one part's elements. */
struct piece {
    const struct part *part;
    uint64_t first, count;
};

typedef void piece_function(const struct stepper *stepper, struct piece piece);

gradd_code stepper_reserve(struct stepper *stepper, uint32_t tensor_count, gradd_error *error) {
    uint64_t chunks = 0;
    for (uint32_t i = 0; i < tensor_count; i++)
        chunks += divide_up(stepper->memory->control->tensors[i].elements, CHUNK_ELEMENTS);
    struct part *parts = reallocarray(stepper->parts, (size_t)tensor_count + 1, sizeof *parts);
    if (!parts)
        return FAIL_NO_MEMORY(error);
    stepper->parts = parts;
    double *sums = reallocarray(stepper->chunk_sums, chunks + 1, sizeof *sums);
    if (!sums)
        return FAIL_NO_MEMORY(error);
    stepper->chunk_sums = sums;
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

/* Lists the tensors that have a gradient, from this step or from earlier in its window. */
static gradd_code gather_parts(struct stepper *stepper, gradd_error *error) {
    const struct job_control *control = stepper->memory->control;
    stepper->part_count = 0;
    stepper->chunk_count = 0;
    for (uint32_t i = 0; i < control->description.tensor_count; i++) {
        struct part part = {&control->tensors[i], stepper->chunk_count, .ready = control->ready[i]};
        if (control->progress.accumulated_steps)
            TRY(read_count(stepper->memory, i, BUFFER_ACCUMULATED, &part.accumulated, error));
        else /* a window starts empty, whatever was loaded */
            write_count(stepper->memory, &part, BUFFER_ACCUMULATED, 0);
        if (!part.ready && !part.accumulated)
            continue;
        TRY(read_count(stepper->memory, i, BUFFER_STEP, &part.step, error));
        stepper->parts[stepper->part_count++] = part;
        stepper->chunk_count += divide_up(part.tensor->elements, CHUNK_ELEMENTS);
    }
    return GRADD_OK;
}

struct pass {
    const struct stepper *stepper;
    piece_function *function;
};

static void visit_chunks(void *context, uint64_t begin, uint64_t end) {
    const struct pass *pass = context;
    const struct part *part = pass->stepper->parts;
    for (uint32_t count = pass->stepper->part_count;
         count > 1;) { /* the last to start by `begin` */
        const uint32_t half = count / 2;
        const bool later = part[half].first_chunk <= begin;
        part += later ? half : 0;
        count = later ? count - half : half;
    }
    for (; begin < end; part++) {
        const uint64_t first = (begin - part->first_chunk) * CHUNK_ELEMENTS;
        const uint64_t count =
            min_u64((end - begin) * CHUNK_ELEMENTS, part->tensor->elements - first);
        pass->function(pass->stepper, (struct piece){part, first, count});
        begin += divide_up(count, CHUNK_ELEMENTS);
    }
}

static void run_pass(const struct stepper *stepper, piece_function *function) {
    struct pass pass = {stepper, function};
    workers_run(stepper->workers, stepper->chunk_count, CHUNKS_PER_CLAIM, visit_chunks, &pass);
}

/* A window's last gradient is added to the sum as it is read, and never stored: that saves a pass,
 * and leaves the sum untouched until the step is decided. */
static struct gradient gradient_at(const struct stepper *stepper, const struct part *part,
                                   uint64_t element) {
    const struct memory *memory = stepper->memory;
    return (struct gradient){
        .values = part->ready ? memory_at(memory, part->tensor, BUFFER_GRADIENT, element) : NULL,
        .accumulated =
            part->accumulated ? memory_at(memory, part->tensor, BUFFER_ACCUMULATOR, element) : NULL,
        .dtype = part->tensor->gradient_dtype,
        .unscale = stepper->unscale,
    };
}

static void inspect_piece(const struct stepper *stepper, struct piece piece) {
    double *sum = stepper->chunk_sums + piece.part->first_chunk + piece.first / CHUNK_ELEMENTS;
    for (uint64_t done = 0; done < piece.count; done += CHUNK_ELEMENTS) {
        const struct gradient gradient = gradient_at(stepper, piece.part, piece.first + done);
        *sum++ = kernel_sum_squares(stepper->isa, &gradient,
                                    min_u64(CHUNK_ELEMENTS, piece.count - done));
    }
}

static double inspect(const struct stepper *stepper) {
    run_pass(stepper, inspect_piece);
    double sum = 0;
    for (uint64_t chunk = 0; chunk < stepper->chunk_count; chunk++)
        sum += stepper->chunk_sums[chunk];
    return sum;
}

static void accumulate_piece(const struct stepper *stepper, struct piece piece) {
    if (!piece.part->ready)
        return;
    const struct gradient gradient = gradient_at(stepper, piece.part, piece.first);
    float *sum = memory_at(stepper->memory, piece.part->tensor, BUFFER_ACCUMULATOR, piece.first);
    kernel_accumulate(stepper->isa, &gradient, sum, piece.count);
}

static void update_piece(const struct stepper *stepper, struct piece piece) {
    const struct memory *memory = stepper->memory;
    const struct tensor_record *tensor = piece.part->tensor;
    struct update update = {
        .weights = memory_at(memory, tensor, BUFFER_WEIGHTS, piece.first),
        .master = memory_at(memory, tensor, BUFFER_MASTER, piece.first),
        .dtype = tensor->dtype,
        .gradient = gradient_at(stepper, piece.part, piece.first),
        .factor = memory->control->decision.factor,
        .coefficients = rule_prepare(memory->rule, &memory->control->groups[tensor->group],
                                     piece.part->step + 1),
    };
    for (unsigned slot = 0; slot < RULE_MAX_SLOTS; slot++)
        update.slots[slot] = memory_at(memory, tensor, BUFFER_SLOT + slot, piece.first);
    kernel_update(stepper->isa, memory->rule, &update, piece.count);
}

static void advance_counts(const struct stepper *stepper, enum step_action action) {
    const struct memory *memory = stepper->memory;
    for (uint32_t i = 0; i < stepper->part_count; i++) {
        const struct part *part = &stepper->parts[i];
        write_count(memory, part, BUFFER_ACCUMULATED,
                    action == STEP_ACCUMULATE ? part->accumulated + part->ready : 0);
        /* Only updates of state count, so that SGD knows the first step of a late momentum. */
        if (action == STEP_UPDATE &&
            memory->rule->slots_needed(memory->control->groups[part->tensor->group].value))
            write_count(memory, part, BUFFER_STEP, part->step + 1);
    }
}

gradd_code stepper_step(struct stepper *stepper, gradd_error *error) {
    struct job_control *control = stepper->memory->control;
    const struct step_inputs inputs = {control->description.config, control->progress,
                                       control->request};
    TRY(gather_parts(stepper, error));
    stepper->unscale = decide_unscale(&inputs);

    control->decision = decide(&inputs, decide_needs_norm(&inputs) ? inspect(stepper) : 0);

    const enum step_action action = control->decision.action;
    if (action != STEP_SKIP)
        run_pass(stepper, action == STEP_UPDATE ? update_piece : accumulate_piece);
    advance_counts(stepper, action);
    control->progress = control->decision.after;
    return GRADD_OK;
}
