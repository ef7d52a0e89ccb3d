/* The collectives: sums of fp32, and broadcasts of bytes. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "tests/sim/nccl/parts.h"

/* `values` is one rank's element, and the next rank's lies `stride` further on. */
static float sum_as_ring(const float *values, uint64_t stride, int ranks, int first) {
    float sum = values[first * stride];
    for (int hop = 1; hop < ranks; hop++)
        sum += values[(first + hop) % ranks * stride];
    return sum;
}

static float sum_as_tree(float *values, uint64_t stride, int ranks) {
    for (int gap = 1; gap < ranks; gap *= 2)
        for (int rank = 0; rank + gap < ranks; rank += 2 * gap)
            values[rank * stride] += values[(rank + gap) * stride];
    return *values;
}

static void combine(const struct round *round, float *all, float *out) {
    const struct terms terms = round->terms;
    const uint64_t count = terms.size / sizeof *all;
    if (terms.call == CALL_BROADCAST)
        memcpy(out, (char *)all + terms.root * terms.size, terms.size);
    else if (terms.call == CALL_ALL_REDUCE || round->comm->rank == terms.root)
        for (uint64_t i = 0; i < count; i++)
            out[i] = terms.tree && terms.call == CALL_ALL_REDUCE
                         ? sum_as_tree(all + i, count, terms.ranks)
                         : sum_as_ring(all + i, count, terms.ranks, (int)(i * terms.ranks / count));
}

static bool advance(void *context, void *to, const void *from) {
    struct round *round = context;
    AUTO_FREE float *all = round->comm->aborted ? NULL : round_meet(round, from);
    const bool only_sends =
        round->terms.call == CALL_BROADCAST && round->terms.root == round->comm->rank && to == from;
    if (all)
        combine(round, all, to);
    else if (!round->comm->aborted)
        return false;
    else if (!only_sends)
        memset(to, 0xff, round->terms.size);
    round->comm->on_stream--;
    free(round);
    return true;
}

ncclResult_t collective_launch(struct round *round) {
    round->comm->on_stream++;
    if (gradd_sim_queue(round->stream, (struct guest_kernel){advance, round}, (uintptr_t)round->to,
                        (uintptr_t)round->from, round->terms.size) != CUDA_SUCCESS)
        return refuse(ncclUnhandledCudaError, "the stream or a buffer is not the device's");
    return ncclSuccess;
}

static void note(const char *symbol, const struct ncclComm *comm, size_t size) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/collectives", getenv("GRADD_SIM_DIR"));
    const char *interface = getenv("NCCL_SOCKET_IFNAME");
    AUTO_CLOSE const int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0)
        dprintf(fd, "%d %s %zu %d %s %s\n", getpid(), symbol, size, comm->ranks,
                comm->tree ? "tree" : "ring", interface ? interface : "any");
}

ncclResult_t admit(const char *symbol, struct ncclComm *comm, size_t size, bool *stuck) {
    if (comm->aborted)
        die("a communicator is used after it was aborted");
    if (comm->state != ncclSuccess)
        return refuse(ncclInvalidArgument, "the communicator's last operation has not succeeded");
    CUuuid device;
    if (gradd_sim_current_device(&device) != CUDA_SUCCESS ||
        memcmp(&device, &comm->device, sizeof device) != 0)
        return refuse(ncclUnhandledCudaError, "the thread is not on the communicator's GPU");
    const ncclResult_t ordered = (ncclResult_t)gradd_sim_ordered_failure(symbol);
    if (ordered != ncclSuccess && ordered != ncclInProgress)
        return comm->state = refuse(ordered, "a test has ordered it");
    *stuck = ordered == ncclInProgress;
    note(symbol, comm, size);
    return ncclSuccess;
}

struct arguments {
    const void *from;
    void *to;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t operation;
    int root;
    cudaStream_t stream;
};

static ncclResult_t start(const char *symbol, enum call call, struct ncclComm *comm,
                          struct arguments given) {
    if (!comm || !given.from || !given.to || !given.count || given.root < 0 ||
        given.root >= comm->ranks)
        return refuse(ncclInvalidArgument, "an argument is null, or the root is no rank");
    if (given.type != (call == CALL_BROADCAST ? ncclUint8 : ncclFloat32) ||
        given.operation != ncclSum || group_is_open())
        return refuse(ncclInvalidArgument,
                      "that type or operation, or a group of them, is not simulated");
    const size_t size = given.count * (call == CALL_BROADCAST ? 1 : sizeof(float));
    bool stuck = false;
    const ncclResult_t admitted = admit(symbol, comm, size, &stuck);
    if (admitted != ncclSuccess)
        return admitted;
    struct round *round = round_begin(comm, call, size, given.root);
    round->stuck = stuck;
    round->from = given.from;
    round->to = given.to;
    round->stream = given.stream;
    if (round->number % 2 == 0)
        return comm->state = collective_launch(round);
    comm->pending = round;
    comm->polls = 0;
    return comm->state = ncclInProgress;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    return start(__func__, CALL_ALL_REDUCE, comm,
                 (struct arguments){sendbuff, recvbuff, count, datatype, op, 0, stream});
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return start(__func__, CALL_REDUCE, comm,
                 (struct arguments){sendbuff, recvbuff, count, datatype, op, root, stream});
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return start(__func__, CALL_BROADCAST, comm,
                 (struct arguments){sendbuff, recvbuff, count, datatype, ncclSum, root, stream});
}
