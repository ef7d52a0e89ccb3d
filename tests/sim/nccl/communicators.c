/* Communicators' lives, and errors. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "tests/sim/nccl/parts.h"

static const char *last_error = "";
static struct ncclComm *communicators;

void die(const char *reason) {
    (void)fprintf(stderr, "simulated NCCL: %s\n", reason);
    abort();
}

ncclResult_t refuse(ncclResult_t result, const char *reason) {
    last_error = reason;
    return result;
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return last_error;
}

const char *ncclGetErrorString(ncclResult_t result) {
    static const char *const sentences[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote process exited",  "in progress"};
    return (size_t)result < COUNT_OF(sentences) ? sentences[result] : "unknown result code";
}

ncclResult_t ncclGetVersion(int *version) {
    const char *wanted = getenv("GRADD_SIM_NCCL_VERSION");
    *version = wanted ? (int)strtol(wanted, NULL, 10) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    static unsigned made;
    const int ordered = gradd_sim_ordered_failure(__func__);
    if (ordered)
        return refuse((ncclResult_t)ordered, "a test has ordered it");
    *uniqueId = (ncclUniqueId){0};
    const char *directory = getenv("GRADD_SIM_DIR");
    if (!directory || snprintf(uniqueId->internal, sizeof uniqueId->internal, "%s/nccl.%d.%u",
                               directory, getpid(), made++) >= NCCL_UNIQUE_ID_BYTES)
        die("GRADD_SIM_DIR is unset, or too long");
    return ncclSuccess;
}

/* A tree for every collective would leave the others without an algorithm. */
static ncclResult_t read_algorithm(bool *tree) {
    const char *value = getenv("NCCL_ALGO");
    *tree = value && strcasecmp(value, "allreduce:tree") == 0;
    return !value || *tree || strcasecmp(value, "allreduce:ring") == 0
               ? ncclSuccess
               : refuse(ncclInvalidUsage, "NCCL_ALGO is not one that is simulated");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    const ncclConfig_t pattern = NCCL_CONFIG_INITIALIZER;
    if (!comm || rank < 0 || rank >= nranks || !*commId.internal)
        return refuse(ncclInvalidArgument, "the rank or the id is invalid");
    if (!config || config->magic != pattern.magic || config->size != pattern.size)
        return refuse(ncclInvalidArgument, "the config is not initialised");
    if (config->blocking != 0 || getenv("NCCL_COMM_BLOCKING"))
        return refuse(ncclInvalidUsage, "a blocking communicator cannot be aborted");
    struct ncclComm made = {commId, rank, nranks, .state = ncclInProgress};
    if (gradd_sim_current_device(&made.device) != CUDA_SUCCESS)
        return refuse(ncclUnhandledCudaError, "the thread has no context that works");
    const int ordered = gradd_sim_ordered_failure(__func__);
    if (ordered)
        return refuse((ncclResult_t)ordered, "a test has ordered it");
    if (read_algorithm(&made.tree) != ncclSuccess)
        return ncclInvalidUsage;
    if (!(made.transfers = calloc(nranks, sizeof *made.transfers)) ||
        !(*comm = malloc(sizeof made)))
        die("the host is out of memory");
    made.next = communicators;
    **comm = made;
    communicators = *comm;
    (*comm)->pending = round_begin(*comm, CALL_INIT, sizeof made.device, 0);
    return ncclInProgress;
}

static ncclResult_t initialise(struct ncclComm *comm) {
    AUTO_FREE CUuuid *devices = round_meet(comm->pending, &comm->device);
    if (!devices)
        return ncclInProgress;
    free(comm->pending);
    for (int i = 0; i < comm->ranks; i++)
        for (int j = 0; j < i; j++)
            if (memcmp(&devices[i], &devices[j], sizeof *devices) == 0)
                return refuse(ncclInvalidUsage, "two ranks are on one GPU");
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    if (!comm || !asyncError)
        return refuse(ncclInvalidArgument, "an argument is null");
    if (comm->aborted)
        die("a communicator is used after it was aborted");
    const int ordered = gradd_sim_ordered_failure(__func__);
    if (ordered)
        comm->state = refuse((ncclResult_t)ordered, "a test has ordered it");
    if (comm->state == ncclInProgress && comm->polls++)
        comm->state = comm->messages                           ? transfers_launch(comm)
                      : comm->pending->terms.call == CALL_INIT ? initialise(comm)
                                                               : collective_launch(comm->pending);
    *asyncError = comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm && comm->aborted)
        die("a communicator is aborted twice");
    if (!comm)
        return ncclSuccess;
    comm->aborted = true;
    for (const struct ncclComm *other = communicators; other; other = other->next)
        if (!other->aborted && other->on_stream &&
            memcmp(&other->device, &comm->device, sizeof comm->device) == 0)
            die("an abort waits for ever for another communicator's work");
    return ncclSuccess;
}
