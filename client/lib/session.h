/* A Trainer.Session stream, one request at a time. Private to libgradd. */
#pragma once

#include "client/lib/client.h"

/* Zero it, and set `client`. */
struct session {
    gradd_client *client;
    grpc_call *call;
    uint64_t connection; /* the client's that `call` is on */
    grpc_metadata_array metadata;
    grpc_byte_buffer *request;              /* kept until session_forget(), to be repeated */
    grpc_byte_buffer *in_flight, *response; /* the first is set while a batch is */
    struct wire_arena arena;
    struct errand errand; /* of `request` */
};

gradd_code session_send(struct session *session, const Gradd__V1__Request *request,
                        gradd_error *error);

/* Waits for the response, which is valid until the next one. An `error` response becomes this
 * function's. After GRADD_INTERRUPTED, the request is still in flight. With none in flight, the
 * connection counts as lost. */
gradd_code session_receive(struct session *session, const Gradd__V1__Response **response,
                           gradd_error *error);

void session_forget(struct session *session);

/* After the daemon has gone: ends the call, and reconnects unless another session has. Then other
 * requests can be exchanged, without interruption, before `request` is repeated. */
gradd_code session_restart(struct session *session, gradd_error *error);
gradd_code session_interject(struct session *session, const Gradd__V1__Request *request,
                             const Gradd__V1__Response **response, gradd_error *error);
gradd_code session_repeat(struct session *session, gradd_error *error);

void session_free(struct session *session);
