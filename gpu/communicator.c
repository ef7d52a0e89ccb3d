#include "gpu/communicator.h"

#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first whose NCCL_ALGO can name one collective. */
#define OLDEST_VERSION NCCL_VERSION(2, 24, 0)

#define FOR_EACH_NCCL_CALL(X)                                                                      \
    X(ncclAllReduce)                                                                               \
    X(ncclBroadcast)                                                                               \
    X(ncclCommAbort)                                                                               \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclGetVersion)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclGroupStart)                                                                              \
    X(ncclRecv)                                                                                    \
    X(ncclReduce)                                                                                  \
    X(ncclSend)

#define MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
static struct {
    int version; /* 0 until it is loaded */
    FOR_EACH_NCCL_CALL(MEMBER)
} nccl;

_Static_assert(sizeof(struct communicator_id) == sizeof(ncclUniqueId), "one holds the other");

#define RESOLVE(name)                                                                              \
    if (!(nccl.name = dlsym(library, #name)))                                                      \
        missing = #name;

static gradd_code load(const char *path, gradd_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, GRADD_UNIMPLEMENTED, "NCCL cannot be loaded (%.400s)", dlerror());
    const char *missing = NULL;
    FOR_EACH_NCCL_CALL(RESOLVE)
    int version = 0;
    if (!nccl.ncclGetVersion || nccl.ncclGetVersion(&version) != ncclSuccess ||
        version < OLDEST_VERSION || version / 10000 != NCCL_MAJOR || missing)
        return FAIL(error, GRADD_UNIMPLEMENTED, "%.400s is not NCCL 2.24 or a later 2.x", path);
    nccl.version = version;
    return GRADD_OK;
}

gradd_code communicators_load(const char *path, int *version, gradd_error *error) {
    if (!nccl.version)
        TRY(load(*path ? path : "libnccl.so.2", error));
    *version = nccl.version;
    return GRADD_OK;
}

void communicators_configure(const char *algorithm, const char *interface, bool insist) {
    char value[64];
    if (algorithm) { /* the other collectives have no tree */
        (void)snprintf(value, sizeof value, "allreduce:%s", algorithm);
        setenv("NCCL_ALGO", value, true);
    }
    if (*interface) { /* without the sign, it is only the start of a name */
        (void)snprintf(value, sizeof value, "=%s", interface);
        setenv("NCCL_SOCKET_IFNAME", value, insist);
    }
}

static gradd_code check(ncclResult_t result, const char *call, gradd_error *error) {
    if (result == ncclSuccess || result == ncclInProgress)
        return GRADD_OK;
    const char *detail = nccl.ncclGetLastError(NULL);
    return FAIL(error, GRADD_PEER_LOST, "%s failed: %s%s%.300s", call,
                nccl.ncclGetErrorString(result), *detail ? "; " : "", detail);
}

#define CHECKED(error, name, ...) check(nccl.name(__VA_ARGS__), #name, (error))

gradd_code communicator_make_id(struct communicator_id *out, gradd_error *error) {
    ncclUniqueId id;
    TRY(CHECKED(error, ncclGetUniqueId, &id));
    memcpy(out, &id, sizeof id);
    return GRADD_OK;
}

gradd_code communicator_open(const struct communicator_id *id, uint32_t rank, uint32_t count,
                             communicator *out, gradd_error *error) {
    ncclUniqueId own;
    memcpy(&own, id, sizeof own);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    unsetenv("NCCL_COMM_BLOCKING"); /* which would override that */
    return CHECKED(error, ncclCommInitRankConfig, out, (int)count, own, (int)rank, &config);
}

gradd_code communicator_poll(communicator own, bool *ready, gradd_error *error) {
    ncclResult_t state = ncclInProgress;
    TRY(CHECKED(error, ncclCommGetAsyncError, own, &state));
    *ready = state == ncclSuccess;
    return check(state, "NCCL", error);
}

void communicator_abort(communicator own) {
    if (own)
        nccl.ncclCommAbort(own);
}

gradd_code communicator_queue(communicator own, struct collective collective, gpu_stream stream,
                              gradd_error *error) {
    void *data = collective.data;
    const uint64_t count = collective.size / sizeof(float);
    const int root = (int)collective.root;
    if (collective.kind == COLLECTIVE_BROADCAST)
        return CHECKED(error, ncclBroadcast, data, data, collective.size, ncclUint8, root, own,
                       stream);
    if (collective.kind == COLLECTIVE_REDUCE)
        return CHECKED(error, ncclReduce, data, data, count, ncclFloat32, ncclSum, root, own,
                       stream);
    return CHECKED(error, ncclAllReduce, data, data, count, ncclFloat32, ncclSum, own, stream);
}

gradd_code communicator_swap(communicator own, const struct transfer *transfers, uint64_t count,
                             gpu_stream stream, gradd_error *error) {
    TRY(check(nccl.ncclGroupStart(), "ncclGroupStart", error));
    gradd_code code = GRADD_OK;
    for (const struct transfer *each = transfers; each < transfers + count && !code; each++)
        code = each->sends ? CHECKED(error, ncclSend, each->data, each->size, ncclUint8,
                                     (int)each->peer, own, stream)
                           : CHECKED(error, ncclRecv, each->data, each->size, ncclUint8,
                                     (int)each->peer, own, stream);
    /* Even after a failure, or the thread's later calls would join the group. */
    const ncclResult_t ended = nccl.ncclGroupEnd();
    return code == GRADD_OK ? check(ended, "ncclGroupEnd", error) : code;
}
