#include "client/lib/session.h"

#include <grpc/byte_buffer.h>

#include "common/bounds.h"
#include "common/text.h"

/* A call over the connection's limit would wait for ever. This leaves room for the probe and for an
 * operator's call. */
enum { MAX_SESSIONS = MAX_CALLS_PER_CONNECTION - 2 };

/* Takes over `packed`. */
static gradd_code start(struct session *session, grpc_byte_buffer *packed, gradd_error *error) {
    const grpc_op ops[] = {
        {GRPC_OP_SEND_MESSAGE, .data.send_message = {packed}},
        {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&session->response}},
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&session->metadata}},
    };
    const size_t count = session->call ? 2 : 4;
    if (!session->call) {
        session->call = client_new_call(session->client, METHOD_SESSION);
        session->connection = session->client->connections;
        session->client->sessions++;
    }
    if (grpc_call_start_batch(session->call, ops, count, session, NULL) != GRPC_CALL_OK) {
        grpc_byte_buffer_destroy(packed);
        return client_lost(session->client, error);
    }
    session->in_flight = packed;
    return GRADD_OK;
}

gradd_code session_repeat(struct session *session, gradd_error *error) {
    return start(session, grpc_byte_buffer_copy(session->request), error); /* shares the bytes */
}

gradd_code session_send(struct session *session, const Gradd__V1__Request *request,
                        gradd_error *error) {
    if (!session->call && session->client->sessions == MAX_SESSIONS)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "a connection holds at most %d jobs; free one, or connect again", MAX_SESSIONS);
    session->request = wire_pack(&request->base);
    const size_t size = grpc_byte_buffer_length(session->request);
    if (size > MAX_MESSAGE_BYTES) /* the daemon would end the session for it */
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the request takes %s, and a message holds %s; send less at a time",
                    text_bytes(size).text, text_bytes(MAX_MESSAGE_BYTES).text);
    session_repeat(session, NULL); /* a failure shows when the response is waited for */
    return GRADD_OK;
}

void session_forget(struct session *session) {
    grpc_byte_buffer_destroy(session->request);
    session->request = NULL;
    session->errand.run = NULL;
}

static void drop_buffers(struct session *session) {
    grpc_byte_buffer_destroy(session->in_flight);
    grpc_byte_buffer_destroy(session->response);
    session->in_flight = session->response = NULL;
}

static gradd_code receive(struct session *session, bool interruptible,
                          const Gradd__V1__Response **response, gradd_error *error) {
    if (session->in_flight)
        TRY(client_wait(session->client, session, interruptible, &session->errand, error));
    *response = session->response ? wire_unpack(&session->arena, &gradd__v1__response__descriptor,
                                                session->response, NULL)
                                  : NULL;
    drop_buffers(session);
    if (!*response)
        return client_lost(session->client, error);
    if ((*response)->kind_case != GRADD__V1__RESPONSE__KIND_ERROR)
        return GRADD_OK;
    const Gradd__V1__Error *refusal = (*response)->error;
    const gradd_code code = refusal->code > GRADD_INTERRUPTED ? refusal->code : GRADD_INTERNAL;
    return FAIL(error, code, "%s", refusal->message);
}

gradd_code session_receive(struct session *session, const Gradd__V1__Response **response,
                           gradd_error *error) {
    return receive(session, true, response, error);
}

gradd_code session_interject(struct session *session, const Gradd__V1__Request *request,
                             const Gradd__V1__Response **response, gradd_error *error) {
    TRY(start(session, wire_pack(&request->base), error));
    return receive(session, false, response, error);
}

static void end_call(struct session *session) {
    if (!session->call)
        return;
    grpc_call_cancel(session->call, NULL);
    if (session->in_flight)
        client_wait(session->client, session, false, NULL, NULL);
    drop_buffers(session);
    grpc_metadata_array_destroy(&session->metadata);
    grpc_metadata_array_init(&session->metadata);
    grpc_call_unref(session->call);
    session->call = NULL;
    session->client->sessions--;
}

gradd_code session_restart(struct session *session, gradd_error *error) {
    end_call(session);
    if (session->connection != session->client->connections)
        return GRADD_OK;
    return client_reconnect(session->client, error);
}

void session_free(struct session *session) {
    if (!forks_in_child()) {
        end_call(session);
        session_forget(session);
    }
    wire_arena_free(&session->arena);
}
