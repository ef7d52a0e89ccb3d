#include "daemon/cluster/relay.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/channel.h"
#include "common/sockets.h"

struct lane {
    struct cluster *cluster;
    struct borrower job;
    int fd;
};

static bool reply(const struct lane *lane, gradd_code code, const void *data, size_t size) {
    const struct reply header = {code, (uint32_t)size};
    return socket_write_all(lane->fd, &header, sizeof header) &&
           socket_write_all(lane->fd, data, size);
}

static bool describe(const struct lane *lane, uint32_t peer) {
    const struct peer_facts facts = cluster_facts(lane->cluster, peer);
    struct peer_description description = {.may_lend = !facts.instance || facts.pool_bytes};
    (void)snprintf(description.address, sizeof description.address, "%s",
                   lane->cluster->peers[peer].address);
    return reply(lane, GRADD_OK, &description, sizeof description);
}

/* False if the runner has gone, or makes no sense. The lender checks the rest. */
static bool forward(struct lane *lane) {
    struct cluster *cluster = lane->cluster;
    struct relay_request asked;
    if (!socket_read_all(lane->fd, &asked, sizeof asked) || asked.kind > RELAY_DESCRIBE ||
        asked.peer >= cluster->peer_count)
        return false;
    if (asked.kind == RELAY_DESCRIBE)
        return describe(lane, asked.peer);
    const size_t size = relay_has_data(asked.kind) ? asked.size : 0;
    AUTO_FREE uint8_t *data = size <= PAGE_BYTES ? malloc(size + 1) : NULL;
    if (!data || !socket_read_all(lane->fd, data, size))
        return false;

    if (asked.copy || asked.kind >= RELAY_COMMIT)
        cluster_follow(cluster, &lane->job);
    Gradd__V1__Borrower job = borrower_message(&lane->job);
    Gradd__V1__LoanRequest request = GRADD__V1__LOAN_REQUEST__INIT;
    request.protocol = PEER_PROTOCOL;
    request.instance = cluster->instance;
    request.node = cluster->node;
    request.job = &job;
    request.copy = asked.copy;
    request.offset = asked.offset;
    request.size = asked.size;
    request.data = (ProtobufCBinaryData){size, data};
    request.stamp = asked.stamp;
    request.least_step = asked.steps.least;
    request.below_step = asked.steps.below;
    request.yields = asked.steps.yields != 0;
    struct wire_arena arena __attribute__((cleanup(wire_arena_free))) = {0};
    const Gradd__V1__LoanAnswer *answer;
    gradd_error error;
    const gradd_code code = peer_call(&cluster->peers[asked.peer], service_method(asked.kind),
                                      &request.base, &arena, &answer, &error);
    return code == GRADD_OK ? reply(lane, code, answer->data.data, answer->data.len)
                            : reply(lane, code, error.message, strlen(error.message));
}

static void *serve(void *argument) {
    struct lane *lane = argument;
    struct cluster *cluster = lane->cluster;
    while (forward(lane)) {
    }
    close(lane->fd);
    free(lane);
    cluster_count_lane(cluster, -1);
    return NULL;
}

gradd_code relay_open(struct cluster *cluster, const struct borrower *job, int *out,
                      gradd_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "cannot make a socket: %m; see the daemon's `ulimit -n`");
    struct lane *lane = malloc(sizeof *lane);
    if (lane)
        *lane = (struct lane){cluster, *job, ends[0]};
    cluster_count_lane(cluster, 1);
    pthread_t thread;
    if (lane && pthread_create(&thread, NULL, serve, lane) == 0) {
        pthread_detach(thread);
        *out = ends[1];
        return GRADD_OK;
    }
    cluster_count_lane(cluster, -1);
    free(lane);
    close(ends[0]);
    close(ends[1]);
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "cannot start a thread for the job; see the daemon's limit on processes");
}
