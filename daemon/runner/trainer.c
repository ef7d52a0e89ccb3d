#include "daemon/runner/trainer.h"

#include <poll.h>

#include "common/channel.h"
#include "common/sockets.h"

gradd_code trainer_prepare(struct trainer *trainer, gradd_error *error) {
    void *signals;
    TRY(region_map(RUNNER_REGION_FD + REGION_STATE, (struct span){0, sizeof *trainer->signals},
                   &signals, error));
    trainer->signals = signals;
    return GRADD_OK;
}

int trainer_take_proof(void) {
    int proof = -1;
    for (int next; socket_receive_fds(RUNNER_DOOR_FD, &next, 1); proof = next)
        cleanup_close(&proof);
    return proof;
}

gradd_code trainer_send(const int *blocks, gradd_error *error) {
    if (!socket_send_fds(RUNNER_DOOR_FD, blocks, REGION_STATE))
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "cannot pass files to the trainer: %m; keep the job's door open, and read it");
    return GRADD_OK;
}

static bool has_hung_up(int socket) {
    return poll(&(struct pollfd){socket, POLLRDHUP, 0}, 1, 0) == 1;
}

bool trainer_await(const struct trainer *trainer, uint32_t segments) {
    while (!signals_await(trainer->signals, segments)) {
        if (has_hung_up(RUNNER_DOOR_FD))
            return false;
        /* A trainer may take any time, or be suspended, until gradd wants the job to end. */
        if (!has_hung_up(RUNNER_CHANNEL_FD))
            atomic_fetch_add(&trainer->control->heartbeat, 1);
    }
    return true;
}
