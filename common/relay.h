/* A runner's way to the node's peers. It has neither their addresses nor the node's key: it asks
 * gradd, which adds whose job it is, and makes the call (proto/peer.proto).
 *
 * A lane is a stream socket that carries one request at a time. Each is answered by a struct reply
 * (channel.h). GRADD_PEER_LOST means that the peer did not answer. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "common/paging.h"

enum { RELAY_LANES = 4, MOST_RESERVED_PAGES = 64, MOST_LABEL_BYTES = 256 };

enum relay_kind {
    RELAY_RESERVE,
    RELAY_DISCARD,
    RELAY_WRITE, /* followed by `size` bytes */
    RELAY_READ,
    RELAY_COMMIT, /* likewise */
    RELAY_FIND,
    RELAY_FORGET,
    RELAY_DESCRIBE, /* gradd itself replies, with a struct peer_description */
};

/* Which of the job's whole copies are looked at, or kept: see LoanRequest. */
struct copy_steps {
    uint64_t least, below;
    uint64_t yields;
};

struct relay_request {
    uint32_t kind;
    uint32_t peer; /* its place in the node's `peers` */
    uint64_t copy;
    uint64_t offset, size;
    uint64_t stamp;
    struct copy_steps steps;
};

static inline bool relay_has_data(enum relay_kind kind) {
    return kind == RELAY_WRITE || kind == RELAY_COMMIT;
}

struct peer_description {
    char address[PEER_ADDRESS_SIZE];
    uint32_t may_lend; /* it is not known to lend nothing */
};

/* A checkpoint's copy in a peer's RAM has a path that starts so. */
#define COPY_PATH_PREFIX "peer://"

static inline bool path_is_of_copy(const char *path) {
    return strncmp(path, COPY_PATH_PREFIX, strlen(COPY_PATH_PREFIX)) == 0;
}

/* The name of a job's file for a peer level starts so, and ends with the peer's address. */
#define PEER_FILE_PREFIX "gradd-peer@"
