/* Copying a job's buffers over the connection. */
#include <inttypes.h>
#include <string.h>

#include "client/lib/job.h"

static gradd_code check_copy(gradd_job *job, uint32_t tensor, const char *name, uint64_t size,
                             gradd_error *error) {
    TRY(job_check_usable(job, error));
    gradd_buffer buffer;
    TRY(layout_find(&job->layout, tensor, name, &buffer, error));
    if (size != buffer.size)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the %s of tensor %u takes %" PRIu64 " bytes, not %" PRIu64
                    "; check the shape and dtype",
                    name, tensor, buffer.size, size);
    return GRADD_OK;
}

gradd_code gradd_job_write(gradd_job *job, uint32_t tensor, const char *name, const void *data,
                           uint64_t size, gradd_error *error) {
    TRY(check_copy(job, tensor, name, size, error));
    Gradd__V1__Write message = GRADD__V1__WRITE__INIT;
    message.tensor = tensor;
    message.buffer = (char *)name;
    for (; message.offset < size; message.offset += PIECE_BYTES) {
        message.data = (ProtobufCBinaryData){min_u64(PIECE_BYTES, size - message.offset),
                                             (uint8_t *)data + message.offset};
        TRY(EXCHANGE(job, WRITE, write, &message, DONE, error));
    }
    return GRADD_OK;
}

gradd_code job_read_start(gradd_job *job, uint32_t tensor, const char *name, void *data,
                          uint64_t size, gradd_error *error) {
    Gradd__V1__Read message = GRADD__V1__READ__INIT;
    message.tensor = tensor;
    message.buffer = (char *)name;
    for (; message.offset < size; message.offset += PIECE_BYTES) {
        message.size = min_u64(PIECE_BYTES, size - message.offset);
        TRY(EXCHANGE(job, READ, read, &message, DATA, error));
        const ProtobufCBinaryData piece = job->response->data->data;
        if (piece.len != message.size)
            return FAIL(error, GRADD_INTERNAL, "the daemon sent %zu bytes for %" PRIu64, piece.len,
                        message.size);
        memcpy((char *)data + message.offset, piece.data, piece.len);
    }
    return GRADD_OK;
}

gradd_code gradd_job_read(gradd_job *job, uint32_t tensor, const char *name, void *data,
                          uint64_t size, gradd_error *error) {
    TRY(check_copy(job, tensor, name, size, error));
    return job_read_start(job, tensor, name, data, size, error);
}
