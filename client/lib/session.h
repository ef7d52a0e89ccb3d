/* A Trainer.Session stream, one request at a time. Private to libgradd. */
#pragma once

#include "client/lib/client.h"

/* Zero it, and set `client`. */
struct session {
    gradd_client *client;
    grpc_call *call;
    grpc_metadata_array metadata;
    grpc_byte_buffer *request, *response; /* `request` is set while one is in flight */
    struct wire_arena arena;
    struct errand errand; /* of the request in flight */
};

gradd_code session_send(struct session *session, const Gradd__V1__Request *request,
                        gradd_error *error);

/* Waits for the response, which is valid until the next one. An `error` response becomes this
 * function's. After GRADD_INTERRUPTED, the request is still in flight. */
gradd_code session_receive(struct session *session, const Gradd__V1__Response **response,
                           gradd_error *error);

void session_free(struct session *session);
