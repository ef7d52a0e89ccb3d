/* Prints the median seconds of a bare round trip on a gRPC stream: two processes on a Unix socket,
 * with gradd's channel arguments, and a server that echoes straight from its completion queue. */
#include <grpc/byte_buffer.h>
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/util.h"
#include "common/wire.h"

enum { WARM_UP = 500, TRIPS = 2000 };

static bool completes(grpc_completion_queue *queue) {
    return grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL).success;
}

static bool run(grpc_call *call, grpc_completion_queue *queue, const grpc_op *ops, size_t count) {
    return grpc_call_start_batch(call, ops, count, call, NULL) == GRPC_CALL_OK && completes(queue);
}

/* Sends the message, and replaces it with the next one to arrive. */
static bool volley(grpc_call *call, grpc_completion_queue *queue, grpc_byte_buffer **message) {
    grpc_byte_buffer *sent = *message;
    *message = NULL;
    const grpc_op ops[] = {
        {GRPC_OP_SEND_MESSAGE, .data.send_message = {sent}},
        {GRPC_OP_RECV_MESSAGE, .data.recv_message = {message}},
    };
    const bool succeeded = run(call, queue, ops, COUNT_OF(ops));
    grpc_byte_buffer_destroy(sent);
    return succeeded && *message;
}

static void serve(int fd, grpc_completion_queue *queue) {
    grpc_server *server = grpc_server_create(wire_channel_args(), NULL);
    grpc_server_register_completion_queue(server, queue, NULL);
    grpc_server_start(server);
    grpc_server_add_channel_from_fd(server, fd, grpc_insecure_server_credentials_create());
    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array metadata = {0};
    grpc_call_details_init(&details);
    grpc_server_request_call(server, &call, &details, &metadata, queue, queue, server);
    grpc_byte_buffer *message = NULL;
    const grpc_op greet = {.op = GRPC_OP_SEND_INITIAL_METADATA};
    const grpc_op receive = {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&message}};
    bool open = completes(queue) && run(call, queue, &greet, 1) && run(call, queue, &receive, 1);
    while (open && message)
        open = volley(call, queue, &message);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool measure(int fd, grpc_completion_queue *queue) {
    grpc_channel *channel = grpc_channel_create_from_fd(
        "echo", fd, grpc_insecure_credentials_create(), wire_channel_args());
    grpc_call *call =
        grpc_channel_create_call(channel, NULL, 0, queue, grpc_slice_from_static_string("/Echo"),
                                 NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    grpc_metadata_array metadata = {0};
    const grpc_op greet[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&metadata}},
    };
    grpc_slice text = grpc_slice_from_static_string("ready");
    grpc_byte_buffer *message = grpc_raw_byte_buffer_create(&text, 1);
    if (!run(call, queue, greet, COUNT_OF(greet)))
        return false;
    static double seconds[WARM_UP + TRIPS];
    for (size_t i = 0; i < COUNT_OF(seconds); i++) {
        const double start = monotonic_seconds();
        if (!volley(call, queue, &message))
            return false;
        seconds[i] = monotonic_seconds() - start;
    }
    qsort(seconds + WARM_UP, TRIPS, sizeof *seconds, compare);
    return printf("%.9f\n", seconds[WARM_UP + TRIPS / 2]) > 0 && fflush(stdout) == 0;
}

int main(void) {
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) != 0)
        return EXIT_FAILURE;
    const pid_t server = fork();
    if (server < 0)
        return EXIT_FAILURE;
    close(fds[server ? 1 : 0]);
    grpc_init();
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    if (server == 0) {
        serve(fds[1], queue);
        _exit(EXIT_SUCCESS);
    }
    const bool measured = measure(fds[0], queue);
    shutdown(fds[0], SHUT_RDWR);
    waitpid(server, NULL, 0);
    _exit(measured ? EXIT_SUCCESS : EXIT_FAILURE);
}
