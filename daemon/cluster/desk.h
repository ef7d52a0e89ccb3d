/* Where the Peer service's threads leave the orders that come in, for the loop to carry out. */
#pragma once

#include <netinet/in.h>
#include <pthread.h>
#include <uv.h>

#include "proto/peer.pb-c.h"

/* It lives, with its message, until it is answered. */
struct slip {
    const Gradd__V1__Order *order;
    char caller[INET6_ADDRSTRLEN]; /* the address that it came from, in numbers */
    /* Any thread, once. */
    void (*answer)(struct slip *slip, const Gradd__V1__Outcome *outcome);
    struct slip *next;
};

/* Set `on_slip` and `context` before the loop runs. */
struct desk {
    void (*on_slip)(void *context, struct slip *slip);
    void *context;
    uv_async_t wake;
    pthread_mutex_t lock;
    struct slip *first;
};

void desk_open(struct desk *desk, uv_loop_t *loop);

/* Any thread. `peer` is the caller as gRPC names it. */
void desk_leave(struct desk *desk, struct slip *slip, const char *peer);
