/* Calls, and waiting for them in bounded time. */
#include <grpc/byte_buffer.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "client/lib/client.h"
#include "common/util.h"

/* Silence is counted in ticks, so that a trainer that was itself suspended blames no daemon. */
enum { TICKS_PER_SECOND = 10, TICK_MS = 1000 / TICKS_PER_SECOND, ERRAND_NAP_NS = 50000 };

grpc_call *client_new_call(gradd_client *client, const char *method) {
    return grpc_channel_create_call(client->channel, NULL, GRPC_PROPAGATE_DEFAULTS, client->queue,
                                    grpc_slice_from_static_string(method), NULL,
                                    gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

static void unary_start(gradd_client *client, struct unary *unary, const char *method,
                        const ProtobufCMessage *request) {
    *unary = (struct unary){.call = client_new_call(client, method), .request = wire_pack(request)};
    const grpc_op ops[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {GRPC_OP_SEND_MESSAGE, .data.send_message = {unary->request}},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&unary->leading}},
        {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&unary->response}},
        {GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {&unary->trailing, &unary->status, &unary->details, NULL}},
    };
    grpc_call_start_batch(unary->call, ops, COUNT_OF(ops), unary, NULL);
}

static void unary_free(struct unary *unary) {
    grpc_byte_buffer_destroy(unary->request);
    grpc_byte_buffer_destroy(unary->response);
    grpc_metadata_array_destroy(&unary->leading);
    grpc_metadata_array_destroy(&unary->trailing);
    grpc_slice_unref(unary->details);
    grpc_call_unref(unary->call);
    unary->call = NULL;
}

static bool completes_within(gradd_client *client, void *tag, int milliseconds) {
    const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                               gpr_time_from_millis(milliseconds, GPR_TIMESPAN));
    return grpc_completion_queue_pluck(client->queue, tag, deadline, NULL).type == GRPC_OP_COMPLETE;
}

/* Returns whether the last probe has been answered, and keeps one in flight. */
static bool probe(gradd_client *client) {
    const bool answered = client->probe.call && completes_within(client, &client->probe, 0);
    if (answered)
        unary_free(&client->probe);
    if (!client->probe.call) {
        const Gradd__V1__StatusRequest request = GRADD__V1__STATUS_REQUEST__INIT;
        unary_start(client, &client->probe, METHOD_STATUS, &request.base);
    }
    return answered;
}

static bool is_interrupted(const gradd_client *client, uint64_t ticks) {
    return ticks >= TICKS_PER_SECOND && client->interrupted && client->interrupted(client->context);
}

static gradd_code interrupted(const gradd_client *client, gradd_error *error) {
    return FAIL(error, GRADD_INTERRUPTED, "interrupted while waiting for the daemon at %s",
                client->path);
}

/* gRPC sleeps in whole milliseconds, so a wait with an errand polls. `idle_ticks` counts those in
 * which only the daemon was waited for. */
static bool completes_this_tick(gradd_client *client, void *tag, struct errand *errand,
                                uint64_t *idle_ticks) {
    ++*idle_ticks;
    const double end = errand && errand->run ? monotonic_seconds() + TICK_MS * 1e-3 : 0;
    while (errand && errand->run) {
        const enum errand_state state = errand->run(errand->context);
        if (state == ERRAND_DONE) {
            errand->run = NULL;
            break;
        }
        if (state != ERRAND_WAITS_FOR_DAEMON)
            *idle_ticks = 0;
        if (completes_within(client, tag, 0))
            return true;
        if (monotonic_seconds() >= end)
            return false;
        if (state != ERRAND_BUSY)
            nanosleep(&(struct timespec){.tv_nsec = ERRAND_NAP_NS}, NULL);
    }
    return completes_within(client, tag, TICK_MS);
}

gradd_code client_wait(gradd_client *client, void *tag, bool interruptible, struct errand *errand,
                       gradd_error *error) {
    uint64_t silent_ticks = 0;
    uint64_t idle_ticks = 0;
    for (uint64_t ticks = 1; !completes_this_tick(client, tag, errand, &idle_ticks); ticks++) {
        if (interruptible && is_interrupted(client, idle_ticks))
            return interrupted(client, error);
        const bool alive = ticks % 3 == 0 && probe(client);
        silent_ticks = alive ? 0 : silent_ticks + 1;
        if ((double)silent_ticks >= client->timeout * TICKS_PER_SECOND) {
            client->timed_out = true;
            shutdown(client->socket.own_fd, SHUT_RDWR);
        }
    }
    return GRADD_OK;
}

void client_end_probe(gradd_client *client) {
    if (!client->probe.call)
        return;
    while (!completes_within(client, &client->probe, TICK_MS))
        continue;
    unary_free(&client->probe);
}

gradd_code client_lost(const gradd_client *client, gradd_error *error) {
    if (client->timed_out)
        return FAIL(error, GRADD_UNAVAILABLE,
                    "the daemon at %s gave no sign of life for %g s; check whether it is stopped, "
                    "or raise GRADD_TIMEOUT",
                    client->path, client->timeout);
    return FAIL(error, GRADD_UNAVAILABLE,
                "lost the connection to the daemon at %s: it died or was shut down; see its log, "
                "and start it again",
                client->path);
}

static gradd_code unary_result(const gradd_client *client, const struct unary *unary,
                               gradd_error *error) {
    if (unary->status == GRPC_STATUS_UNAVAILABLE || unary->status == GRPC_STATUS_CANCELLED ||
        unary->status == GRPC_STATUS_UNKNOWN ||
        (unary->status == GRPC_STATUS_OK && !unary->response))
        return client_lost(client, error);
    if (unary->status != GRPC_STATUS_OK)
        return FAIL(error, (gradd_code)unary->status, "%.*s",
                    (int)GRPC_SLICE_LENGTH(unary->details),
                    (const char *)GRPC_SLICE_START_PTR(unary->details));
    return GRADD_OK;
}

gradd_code client_call(gradd_client *client, const char *method, const ProtobufCMessage *request,
                       const ProtobufCMessageDescriptor *type, struct wire_arena *arena,
                       const ProtobufCMessage **response, gradd_error *error) {
    TRY(forks_check(error));
    struct unary unary;
    unary_start(client, &unary, method, request);
    gradd_code code = client_wait(client, &unary, true, NULL, error);
    if (code == GRADD_OK) {
        code = unary_result(client, &unary, error);
    } else {
        grpc_call_cancel(unary.call, NULL);
        client_wait(client, &unary, false, NULL, NULL);
    }
    if (code == GRADD_OK && !(*response = wire_unpack(arena, type, unary.response, NULL)))
        code = FAIL(error, GRADD_INTERNAL, "what answers at %s is not gradd", client->path);
    unary_free(&unary);
    return code;
}

/* Greets the daemon on a connection of its own, and waits for the answer. */
static gradd_code greet(gradd_client *client, const char *magic, const uint8_t ticket[TICKET_SIZE],
                        const int *fds, size_t count, int *fd, gradd_error *error) {
    TRY(socket_connect(client->path, fd, error));
    struct handover_request request;
    memcpy(request.magic, magic, sizeof request.magic);
    memcpy(request.ticket, ticket, TICKET_SIZE);
    if (socket_send(*fd, &request, sizeof request, fds, count) != sizeof request)
        return client_lost(client, error);
    struct pollfd answer = {.fd = *fd, .events = POLLIN};
    for (uint64_t ticks = 1; poll(&answer, 1, TICK_MS) != 1; ticks++)
        if ((double)ticks >= client->timeout * TICKS_PER_SECOND) {
            client->timed_out = true;
            return client_lost(client, error);
        }
    return GRADD_OK;
}

gradd_code client_hand_back(gradd_client *client, const uint8_t id[TICKET_SIZE], const int *fds,
                            size_t count, gradd_error *error) {
    AUTO_CLOSE int fd = -1;
    TRY(greet(client, HAND_BACK_MAGIC, id, fds, count, &fd, error));
    char answer[1 + sizeof error->message] = "";
    if (recv(fd, answer, sizeof answer - 1, 0) < 1)
        return client_lost(client, error);
    return *answer == GRADD_OK ? GRADD_OK : FAIL(error, (gradd_code)*answer, "%s", answer + 1);
}

gradd_code client_fetch_files(gradd_client *client, const uint8_t ticket[TICKET_SIZE], int *fds,
                              size_t count, gradd_error *error) {
    AUTO_CLOSE int fd = -1;
    TRY(greet(client, HANDOVER_MAGIC, ticket, NULL, 0, &fd, error));
    if (!socket_receive_fds(fd, fds, count))
        return FAIL(error, GRADD_UNAVAILABLE,
                    "the daemon at %s did not hand over the job's memory; see its log and your "
                    "`ulimit -n`, or stream the gradients",
                    client->path);
    return GRADD_OK;
}
