/* Gradients that are lists of rows, on their way to the job. Private to libgradd. */
#pragma once

#include "client/lib/mapping.h"
#include "common/wire.h"

/* Zero it at first. */
struct row_outbox {
    uint64_t size, rows;    /* of the job's room for them */
    gradd_mapping *mapping; /* of that room; null if streaming */

    /* The parts of the last Step, with room for as many as the job had tensors. */
    uint32_t capacity;
    Gradd__V1__Rows *messages, **list;
    uint32_t *dense;
    bool *listed;
};

/* Brings the step's rows to the job and lists them in `message`, whose `ready` then has only the
 * other tensors. */
gradd_code rows_send(gradd_job *job, const gradd_step *step, Gradd__V1__Step *message,
                     gradd_error *error);

gradd_code rows_take_room(gradd_job *job, const Gradd__V1__RowRoom *room, gradd_error *error);

void rows_free(struct row_outbox *outbox);
