/* A connection to the daemon, and how calls wait on it. Private to libgradd. */
#pragma once

#include "client/lib/forks.h"
#include "common/sockets.h"
#include "common/wire.h"

/* A unary call in flight, whose address is its tag. */
struct unary {
    grpc_call *call;
    grpc_byte_buffer *request, *response;
    grpc_metadata_array leading, trailing;
    grpc_status_code status;
    grpc_slice details;
};

struct gradd_client {
    char path[SOCKET_PATH_SIZE];
    struct guarded_socket socket;
    grpc_channel *channel;
    grpc_completion_queue *queue;
    double timeout;
    bool timed_out;
    unsigned sessions;
    struct unary probe; /* asks for a sign of life during a long wait */
    int (*interrupted)(void *context);
    void *context;
    void (*revive)(void *context);
    void *revive_context;
    uint64_t connections; /* rises with each new one */
};

/* Replaces the connection with a new one to the same path. If that fails, the old one stays. */
gradd_code client_reconnect(gradd_client *client, gradd_error *error);

grpc_call *client_new_call(gradd_client *client, const char *method);

/* What the calling thread must keep doing while it waits. */
enum errand_state { ERRAND_BUSY, ERRAND_WAITS_FOR_GPU, ERRAND_WAITS_FOR_DAEMON, ERRAND_DONE };

struct errand {
    enum errand_state (*run)(void *context); /* null for none, and once it is done */
    void *context;
};

/* Waits for the batch with this tag. If the daemon falls silent the connection is cut, which
 * completes the batch. The only failure is GRADD_INTERRUPTED, which leaves it in flight; that
 * never happens while the errand, which may be null, is getting on. */
gradd_code client_wait(gradd_client *client, void *tag, bool interruptible, struct errand *errand,
                       gradd_error *error);

/* Collects the probe, once the connection has been cut. */
void client_end_probe(gradd_client *client);

/* The error for a call that ended because the connection did. */
gradd_code client_lost(const gradd_client *client, gradd_error *error);

/* Makes a unary call. The response lives in `arena`. */
gradd_code client_call(gradd_client *client, const char *method, const ProtobufCMessage *request,
                       const ProtobufCMessageDescriptor *type, struct wire_arena *arena,
                       const ProtobufCMessage **response, gradd_error *error);

/* Gives a job's files to a daemon that does not have it. */
gradd_code client_hand_back(gradd_client *client, const uint8_t id[TICKET_SIZE], const int *fds,
                            size_t count, gradd_error *error);

/* Trades a ticket for a job's files. */
gradd_code client_fetch_files(gradd_client *client, const uint8_t ticket[TICKET_SIZE], int *fds,
                              size_t count, gradd_error *error);
