/* Keeps a forked child away from its parent's connections and memory. Any thread.
 *
 * A child has none of gRPC's threads but shares its epoll set, so any gRPC call there would hang
 * and break the parent. Every entry point and destructor therefore asks forks_in_child(). */
#pragma once

#include <sys/types.h>

#include "common/regions.h"

/* A connection's two fds: gRPC's, which it may close at any time, and the library's own copy. */
struct guarded_socket {
    int grpc_fd, own_fd;
    ino_t inode;
    struct guarded_socket *next;
};

/* Until it is forgotten, a child gets /dev/null in place of both fds, so that the daemon sees the
 * connection close when the parent closes it. */
void forks_guard(struct guarded_socket *socket);
void forks_forget(struct guarded_socket *socket);

/* A shared mapping of a job's file. Until it is forgotten, a child gets a copy-on-write one in its
 * place, so that nothing the child writes reaches the parent's weights, gradients or state. */
struct guarded_memory {
    void *base;
    struct span span;
    int fd;
    bool overlay; /* it lies over part of another */
    struct guarded_memory *next, **link;
};

void forks_guard_memory(struct guarded_memory *memory);
/* Accepts one that is zeroed, or already forgotten. */
void forks_forget_memory(struct guarded_memory *memory);

/* Whether this process was forked from one that had used gRPC. */
bool forks_in_child(void);
/* The same, as an error. */
gradd_code forks_check(gradd_error *error);
