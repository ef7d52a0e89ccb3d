#include <inttypes.h>
#include <string.h>

#include "client/lib/job.h"

/* Each list starts a cache line. */
enum { LIST_ALIGNMENT = 64 };
/* Far beyond what the daemon grants, and small enough for the sum over a job's tensors. */
#define MOST_LIST_BYTES (UINT64_C(1) << 45)

static void unmap_room(struct row_outbox *outbox) {
    if (outbox->mapping)
        mapping_leave(outbox->mapping, false);
    outbox->mapping = NULL;
}

static void free_messages(struct row_outbox *outbox) {
    free(outbox->messages);
    free(outbox->list);
    free(outbox->dense);
    free(outbox->listed);
}

void rows_free(struct row_outbox *outbox) {
    unmap_room(outbox);
    free_messages(outbox);
}

gradd_code rows_take_room(gradd_job *job, const Gradd__V1__RowRoom *room, gradd_error *error) {
    struct row_outbox *outbox = &job->outbox;
    const int fd = job->layout.fds[REGION_STATE];
    unmap_room(outbox);
    outbox->size = room->size;
    outbox->rows = room->rows;
    return fd < 0 ? GRADD_OK
                  : mapping_of_file(fd, (struct span){room->offset, room->size}, &outbox->mapping,
                                    error);
}

static gradd_code reserve_messages(struct row_outbox *outbox, uint32_t count, gradd_error *error) {
    if (count <= outbox->capacity)
        return GRADD_OK;
    free_messages(outbox);
    outbox->messages = calloc(count, sizeof *outbox->messages);
    outbox->list = calloc(count, sizeof(Gradd__V1__Rows *));
    outbox->dense = calloc(count, sizeof *outbox->dense);
    outbox->listed = calloc(count, sizeof *outbox->listed);
    outbox->capacity =
        outbox->messages && outbox->list && outbox->dense && outbox->listed ? count : 0;
    return outbox->capacity ? GRADD_OK : FAIL_NO_MEMORY(error);
}

static uint64_t indices_size(const gradd_rows *rows) {
    return rows->count * rows->dimensions * sizeof *rows->indices;
}

static gradd_code check_list(const gradd_job *job, const gradd_rows *rows, gradd_error *error) {
    gradd_buffer weights;
    TRY(check_reserved(rows->reserved, COUNT_OF(rows->reserved), error));
    TRY(layout_find(&job->layout, rows->tensor, "weights", &weights, error));
    if (job->outbox.listed[rows->tensor])
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the step has two lists of rows for tensor %u; join them", rows->tensor);
    if (rows->dimensions > MAX_DIMENSIONS || rows->count > MAX_TENSOR_ELEMENTS ||
        indices_size(rows) > MOST_LIST_BYTES || rows->values_size > MOST_LIST_BYTES ||
        (indices_size(rows) && !rows->indices) || (rows->values_size && !rows->values))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the rows of tensor %u cannot be %" PRIu64 " with %u indices each and %" PRIu64
                    " bytes of values; check the sizes, and that neither pointer is null",
                    rows->tensor, rows->count, rows->dimensions, rows->values_size);
    return GRADD_OK;
}

/* Lays the lists out one behind the other, and says what room they need. */
static gradd_code describe(gradd_job *job, const gradd_step *step, Gradd__V1__ReserveRows *needed,
                           gradd_error *error) {
    struct row_outbox *outbox = &job->outbox;
    for (size_t i = 0; i < step->row_count; i++) {
        const gradd_rows *rows = &step->rows[i];
        TRY(check_list(job, rows, error));
        outbox->listed[rows->tensor] = true;
        Gradd__V1__Rows *message = outbox->list[i] = &outbox->messages[i];
        gradd__v1__rows__init(message);
        message->tensor = rows->tensor;
        message->dimensions = rows->dimensions;
        message->count = rows->count;
        message->offset = needed->size;
        message->size = indices_size(rows) + rows->values_size;
        needed->size += round_up(message->size, LIST_ALIGNMENT);
        needed->rows += rows->count;
    }
    return GRADD_OK;
}

/* Batches differ a little from step to step, and each new room costs its page faults. */
static gradd_code reserve(gradd_job *job, Gradd__V1__ReserveRows needed, gradd_error *error) {
    if (needed.size <= job->outbox.size && needed.rows <= job->outbox.rows)
        return GRADD_OK;
    needed.size += needed.size / 4;
    needed.rows += needed.rows / 4;
    return EXCHANGE(job, RESERVE_ROWS, reserve_rows, &needed, ROW_ROOM, error);
}

static gradd_code put(gradd_job *job, uint64_t offset, const void *data, uint64_t size,
                      gradd_error *error) {
    if (job->outbox.mapping && size)
        memcpy(job->outbox.mapping->base + offset, data, size);
    Gradd__V1__Write message = GRADD__V1__WRITE__INIT;
    message.rows = true;
    for (uint64_t done = 0; !job->outbox.mapping && done < size; done += PIECE_BYTES) {
        message.offset = offset + done;
        message.data =
            (ProtobufCBinaryData){min_u64(PIECE_BYTES, size - done), (uint8_t *)data + done};
        TRY(EXCHANGE(job, WRITE, write, &message, DONE, error));
    }
    return GRADD_OK;
}

static gradd_code deliver(gradd_job *job, const gradd_step *step, Gradd__V1__ReserveRows needed,
                          gradd_error *error) {
    static const char padding[LIST_ALIGNMENT];
    TRY(reserve(job, needed, error));
    uint64_t end = 0;
    for (size_t i = 0; i < step->row_count; i++) {
        const gradd_rows *rows = &step->rows[i];
        const uint64_t offset = job->outbox.messages[i].offset;
        TRY(put(job, end, padding, offset - end, error)); /* a stream has no gaps */
        TRY(put(job, offset, rows->indices, indices_size(rows), error));
        TRY(put(job, offset + indices_size(rows), rows->values, rows->values_size, error));
        end = offset + job->outbox.messages[i].size;
    }
    return GRADD_OK;
}

/* The daemon says what is wrong with a number that is not a tensor's. */
static gradd_code keep_dense(const gradd_job *job, Gradd__V1__Step *message, gradd_error *error) {
    const struct row_outbox *outbox = &job->outbox;
    const uint32_t tensors = job->layout.tensor_count;
    if (message->n_ready > tensors)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the step lists %zu tensors, but the job has %u; list each once",
                    message->n_ready, tensors);
    size_t count = 0;
    for (const uint32_t *ready = message->ready; ready < message->ready + message->n_ready; ready++)
        if (*ready >= tensors || !outbox->listed[*ready])
            outbox->dense[count++] = *ready;
    message->ready = outbox->dense;
    message->n_ready = count;
    return GRADD_OK;
}

gradd_code rows_send(gradd_job *job, const gradd_step *step, Gradd__V1__Step *message,
                     gradd_error *error) {
    struct row_outbox *outbox = &job->outbox;
    if (!step->row_count)
        return GRADD_OK;
    if (!step->rows)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "the step has a row_count, but no `rows`");
    TRY(reserve_messages(outbox, job->layout.tensor_count + 1, error));
    memset(outbox->listed, 0, outbox->capacity * sizeof *outbox->listed);
    Gradd__V1__ReserveRows needed = GRADD__V1__RESERVE_ROWS__INIT;
    TRY(describe(job, step, &needed, error));
    TRY(keep_dense(job, message, error));
    message->rows = outbox->list;
    message->n_rows = step->row_count;
    const gradd_code code = deliver(job, step, needed, error);
    job->step_unsent = code == GRADD_INTERRUPTED;
    return code;
}
