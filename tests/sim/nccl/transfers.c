/* Sends and receives of bytes, and groups of them. Each message is a file, which its receiver
 * removes. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/sim/nccl/parts.h"

/* nccl.h declares ncclGroupStart and ncclGroupEnd without prototypes. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

struct message {
    struct ncclComm *comm;
    bool sends, stuck;
    void *data;
    size_t size;
    cudaStream_t stream;
    char path[NCCL_UNIQUE_ID_BYTES + 64];
    struct message *next;
};

static struct {
    unsigned depth;
    ncclResult_t failure;
    struct message *first, **last;
} group = {.last = &group.first};

bool group_is_open(void) { return group.depth > 0; }

/* NOLINTNEXTLINE(readability-non-const-parameter): a guest kernel's type */
static bool post(void *context, void *to, const void *from) {
    (void)to;
    const struct message *message = context;
    char part[sizeof message->path + 8];
    (void)snprintf(part, sizeof part, "%s.part", message->path);
    if (message->comm->aborted || message->stuck)
        return message->comm->aborted;
    AUTO_CLOSE const int fd = open(part, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return write(fd, from, message->size) == (ssize_t)message->size &&
           rename(part, message->path) == 0;
}

static bool take(void *context, void *to, const void *from) {
    (void)from;
    const struct message *message = context;
    if (message->comm->aborted) {
        memset(to, 0xff, message->size);
        return true;
    }
    AUTO_CLOSE const int fd = message->stuck ? -1 : open(message->path, O_RDONLY | O_CLOEXEC);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return false;
    if ((size_t)file.st_size != message->size)
        die("a send and its receive differ in their count");
    return read(fd, to, message->size) == file.st_size && unlink(message->path) == 0;
}

static bool end(void *context, void *to, const void *from) {
    (void)to;
    (void)from;
    struct message *message = context;
    if (message->sends && !message->comm->aborted && access(message->path, F_OK) == 0)
        return false;
    message->comm->on_stream--;
    free(message);
    return true;
}

static bool queue(struct message *message, bool (*advance)(void *, void *, const void *)) {
    return gradd_sim_queue(message->stream, (struct guest_kernel){advance, message},
                           (uintptr_t)message->data, (uintptr_t)message->data,
                           message->size) == CUDA_SUCCESS;
}

/* All sends are on their way before any receive waits, and none ends before it was received. */
ncclResult_t transfers_launch(struct ncclComm *comm) {
    bool queued = true;
    for (struct message *each = comm->messages; each; each = each->next)
        queued &= !each->sends || queue(each, post);
    for (struct message *each = comm->messages; each; each = each->next)
        queued &= each->sends || queue(each, take);
    while (comm->messages && queued) {
        struct message *each = comm->messages;
        comm->messages = each->next;
        comm->on_stream++;
        queued = queue(each, end);
    }
    return queued ? ncclSuccess
                  : refuse(ncclUnhandledCudaError, "the stream or a buffer is not the device's");
}

ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    if (!group.depth)
        return refuse(ncclInvalidUsage, "no group is open");
    if (--group.depth)
        return ncclSuccess;
    struct message *messages = group.first;
    const ncclResult_t failure = group.failure;
    group.first = NULL;
    group.last = &group.first;
    group.failure = ncclSuccess;
    if (!messages)
        return failure;
    struct ncclComm *comm = messages->comm;
    comm->messages = messages;
    comm->polls = 0;
    if (failure != ncclSuccess)
        return comm->state = failure;
    return comm->state = comm->groups++ % 2 ? transfers_launch(comm) : ncclInProgress;
}

static ncclResult_t add(const char *symbol, struct message message, ncclDataType_t type, int peer) {
    struct ncclComm *comm = message.comm;
    if (!comm || !message.data || !message.size || peer < 0 || peer >= comm->ranks ||
        peer == comm->rank)
        return refuse(ncclInvalidArgument, "an argument is null, or the peer is no other rank");
    if (type != ncclUint8 ||
        (group.first && (group.first->comm != comm || group.first->stream != message.stream)))
        return refuse(ncclInvalidArgument, "that type, or such a group, is not simulated");
    const ncclResult_t admitted = admit(symbol, comm, message.size, &message.stuck);
    if (admitted != ncclSuccess)
        return admitted;
    (void)snprintf(message.path, sizeof message.path, "%.*s.from%d.to%d.%" PRIu64,
                   NCCL_UNIQUE_ID_BYTES, comm->id.internal, message.sends ? comm->rank : peer,
                   message.sends ? peer : comm->rank, comm->transfers[peer][message.sends]++);
    if (!(*group.last = malloc(sizeof message)))
        die("the host is out of memory");
    **group.last = message;
    group.last = &(*group.last)->next;
    return ncclSuccess;
}

/* A call outside any group is one of its own. */
static ncclResult_t start(const char *symbol, struct message message, ncclDataType_t type,
                          int peer) {
    ncclGroupStart();
    const ncclResult_t added = add(symbol, message, type, peer);
    group.failure = group.failure == ncclSuccess ? added : group.failure;
    const ncclResult_t ended = ncclGroupEnd();
    return added == ncclSuccess ? ended : added;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return start(__func__, (struct message){comm, true, .data = (void *)sendbuff, count, stream},
                 datatype, peer);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return start(__func__, (struct message){comm, false, .data = recvbuff, count, stream}, datatype,
                 peer);
}
