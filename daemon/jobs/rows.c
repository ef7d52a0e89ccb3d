#include "daemon/jobs/rows.h"

#include <inttypes.h>

/* More than any machine holds, and too little for a sum to overflow. */
#define MOST_ROW_BYTES (UINT64_C(1) << 48)

static uint64_t cost(struct row_room room) { return room.span.size + room.rows * ROW_BOOKKEEPING; }

static bool is_possible(uint64_t size, uint64_t rows) {
    return size <= MOST_ROW_BYTES && rows <= MAX_TENSOR_ELEMENTS;
}

static void finish_reserve(struct job *job, bool succeeded, const void *data, size_t size) {
    (void)data;
    (void)size;
    const struct row_room room = job->command.row_room;
    job_refund(job, cost(succeeded ? job->row_room : room));
    if (!succeeded)
        return;
    job->row_room = room;
    job->rows_written = 0;
    job->catalog.region_end[REGION_STATE] = room.span.offset + room.span.size;
    /* The new offset with the old size is within the file too, should gradd die between them. */
    job->control->description.row_room.span.offset = room.span.offset;
    atomic_signal_fence(memory_order_seq_cst);
    job->control->description.row_room = room;
}

gradd_code job_reserve_rows(struct job *job, uint64_t size, uint64_t rows, struct waiter *waiter,
                            gradd_error *error) {
    const struct row_room old = job->row_room;
    if (!is_possible(size, rows))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "a step has at most 2^40 rows in 2^48 bytes, not %" PRIu64 " in %" PRIu64, rows,
                    size);
    if (size <= old.span.size && rows <= old.rows) {
        job_send(job, &(struct command){.kind = COMMAND_NOTHING}, NULL, NULL, waiter);
        return GRADD_OK;
    }
    const struct row_room room = {
        {round_up(job->catalog.region_end[REGION_STATE], HUGE_PAGE),
         max_u64(round_up(max_u64(size, 1), 4 * KIB), old.span.size)},
        max_u64(rows, old.rows),
    };
    TRY(job_charge(job, cost(room), error));
    job_send(job, &(struct command){COMMAND_ROW_ROOM, .row_room = room}, NULL, finish_reserve,
             waiter);
    return GRADD_OK;
}

gradd_code job_write_rows(struct job *job, struct span bytes, const void *data,
                          struct waiter *waiter, gradd_error *error) {
    const uint64_t size = job->row_room.span.size;
    if (bytes.offset && bytes.offset != job->rows_written)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "rows must be written in order: the next offset is %" PRIu64 ", not %" PRIu64,
                    job->rows_written, bytes.offset);
    if (bytes.size > size - bytes.offset)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "%" PRIu64 " bytes at offset %" PRIu64
                    " are not within the room for rows (%" PRIu64 " bytes); send ReserveRows first",
                    bytes.size, bytes.offset, size);
    job->rows_written = bytes.offset + bytes.size;
    const struct command command = {bytes.size ? COMMAND_WRITE_ROWS : COMMAND_NOTHING,
                                    .copy = {.offset = bytes.offset, .size = bytes.size}};
    job_send(job, &command, bytes.size ? data : NULL, NULL, waiter);
    return GRADD_OK;
}

static gradd_code check_rule(const struct rule *rule, const struct tensor *tensor,
                             struct groups groups, gradd_error *error) {
    const uint32_t group = tensor->record.group;
    if (rule->takes == TAKES_DENSE)
        return FAIL(
            error, GRADD_INVALID_ARGUMENT,
            "the gradient of \"%s\" is sparse, and %s needs a dense one; give that "
            "parameter to SparseAdam, SGD or Adagrad, or for an embedding pass sparse=False",
            tensor->name, rule->name);
    if (rule->decays && group < groups.count && rule->decays(groups.values[group].value))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the gradient of \"%s\" is sparse, but weight_decay changes every row; put it "
                    "in a group with weight_decay=0, or for an embedding pass sparse=False",
                    tensor->name);
    return GRADD_OK;
}

gradd_code job_check_rows(struct job *job, const struct step_spec *step, gradd_error *error) {
    struct catalog *catalog = &job->catalog;
    for (const struct row_spec *spec = step->rows; spec < step->rows + step->row_count; spec++) {
        TRY(catalog_check_listing(catalog, spec->tensor, error));
        TRY(check_rule(catalog->rule, &catalog->tensors[spec->tensor], step->groups, error));
    }
    return GRADD_OK;
}

void job_request_rows(struct job *job, const struct step_spec *step) {
    struct job_control *control = job->control;
    control->request.row_bytes =
        job->catalog.streamed ? job->rows_written : job->row_room.span.size;
    for (const struct row_spec *spec = step->rows; spec < step->rows + step->row_count; spec++) {
        control->marks[spec->tensor] |= MARK_READY | MARK_ROWS;
        control->row_lists[spec->tensor] = spec->list;
    }
}

gradd_code job_adopt_rows(struct job *job, struct row_room room, uint64_t state_size,
                          uint64_t *bytes, gradd_error *error) {
    if (!is_possible(room.span.size, room.rows) || room.span.offset % HUGE_PAGE ||
        room.span.offset > state_size || room.span.size > state_size - room.span.offset)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "its room for rows is damaged");
    uint64_t *end = &job->catalog.region_end[REGION_STATE];
    *end = max_u64(*end, room.span.offset + room.span.size);
    job->row_room = room;
    *bytes += cost(room);
    return GRADD_OK;
}
