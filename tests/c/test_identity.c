/* Holds gRPC to the two undocumented habits that identify_call() relies on. If the fd were closed
 * under a live call, its number could pass to another user's connection, and so would the call. */
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/wire.h"
#include "daemon/rpc/identity.h"
#include "tests/c/testing.h"

static grpc_completion_queue *queue;

static bool completes_within(int milliseconds) {
    const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                               gpr_time_from_millis(milliseconds, GPR_TIMESPAN));
    return grpc_completion_queue_next(queue, deadline, NULL).type == GRPC_OP_COMPLETE;
}

static void await_event(void) { assert_true(completes_within(30000)); }

static void start(grpc_call *call, grpc_op op) {
    assert_int_equal(grpc_call_start_batch(call, &op, 1, call, NULL), GRPC_CALL_OK);
}

static ino_t inode_of(int fd) {
    struct stat info;
    return fstat(fd, &info) == 0 ? info.st_ino : 0;
}

static grpc_server *serve(int fd) {
    grpc_server *server = grpc_server_create(wire_channel_args(), NULL);
    grpc_server_register_completion_queue(server, queue, NULL);
    grpc_server_start(server);
    grpc_server_credentials *credentials = grpc_insecure_server_credentials_create();
    grpc_server_add_channel_from_fd(server, fd, credentials);
    grpc_server_credentials_release(credentials);
    return server;
}

static grpc_channel *connect_to(int fd) {
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    grpc_channel *channel = grpc_channel_create_from_fd("t", fd, credentials, wire_channel_args());
    grpc_channel_credentials_release(credentials);
    return channel;
}

static grpc_call *begin_call(grpc_channel *channel) {
    grpc_call *call = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                               grpc_slice_from_static_string(METHOD_SESSION), NULL,
                                               gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    start(call, (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA});
    await_event();
    return call;
}

static void assert_names_fd(grpc_call *call, int fd) {
    char expected[32];
    (void)snprintf(expected, sizeof expected, "fd:%d", fd);
    char *peer = grpc_call_get_peer(call);
    assert_string_equal(peer, expected);
    gpr_free(peer);
    struct caller caller;
    assert_ok(identify_call(call, &caller, NULL));
    assert_true(caller.uid == geteuid() && caller.gid == getegid() && caller.pid == getpid());
}

TEST(a_call_names_its_fd_and_keeps_it_open) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    const ino_t inode = inode_of(ends[0]);
    grpc_init();
    queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server *server = serve(ends[0]);
    grpc_channel *channel = connect_to(ends[1]);
    grpc_call *client_call = begin_call(channel);

    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array metadata = {0};
    grpc_call_details_init(&details);
    grpc_server_request_call(server, &call, &details, &metadata, queue, queue, server);
    await_event();
    assert_names_fd(call, ends[0]);

    int cancelled = 0;
    start(call, (grpc_op){GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server = {&cancelled}});
    assert_int_equal(shutdown(ends[1], SHUT_RDWR), 0);
    grpc_call_unref(client_call);
    grpc_channel_destroy(channel);
    await_event();
    assert_true(cancelled);
    assert_false(completes_within(300)); /* time for gRPC to close whatever it is going to */
    assert_int_equal(inode_of(ends[0]), inode);
    assert_names_fd(call, ends[0]);

    grpc_call_unref(call);
    for (int tries = 0; tries < 3000 && inode_of(ends[0]) == inode; tries++)
        assert_false(completes_within(10));
    assert_int_not_equal(inode_of(ends[0]), inode);

    grpc_call_details_destroy(&details);
    grpc_metadata_array_destroy(&metadata);
    grpc_server_shutdown_and_notify(server, queue, server);
    await_event();
    grpc_server_destroy(server);
    grpc_completion_queue_destroy(queue);
    grpc_shutdown_blocking();
}

TEST(what_is_not_a_connection_is_nobody) {
    struct caller caller;
    AUTO_CLOSE const int unconnected = socket(AF_UNIX, SOCK_STREAM, 0);
    assert_int_equal(identify_socket(unconnected, &caller, NULL), GRADD_PERMISSION_DENIED);
    assert_int_equal(identify_socket(-1, &caller, NULL), GRADD_PERMISSION_DENIED);
}

TEST(only_root_and_the_daemons_user_are_operators) {
    assert_true(caller_is_operator(&(struct caller){.uid = 0}));
    assert_true(caller_is_operator(&(struct caller){.uid = geteuid()}));
    assert_false(caller_is_operator(&(struct caller){.uid = geteuid() + 1}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_names_its_fd_and_keeps_it_open),
        cmocka_unit_test(what_is_not_a_connection_is_nobody),
        cmocka_unit_test(only_root_and_the_daemons_user_are_operators),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
