#include "daemon/cluster/desk.h"

#include <stdio.h>
#include <string.h>

#include "common/util.h"

static void on_wake(uv_async_t *wake) {
    struct desk *desk = CONTAINER_OF(wake, struct desk, wake);
    pthread_mutex_lock(&desk->lock);
    struct slip *slip = desk->first;
    desk->first = NULL;
    pthread_mutex_unlock(&desk->lock);
    for (struct slip *next; slip; slip = next) {
        next = slip->next;
        desk->on_slip(desk->context, slip);
    }
}

void desk_open(struct desk *desk, uv_loop_t *loop) {
    pthread_mutex_init(&desk->lock, NULL);
    uv_async_init(loop, &desk->wake, on_wake);
}

/* From "ipv4:10.0.0.1:PORT" or "ipv6:[::1]:PORT", whose brackets some releases of gRPC escape. */
static void read_host(const char *peer, char out[INET6_ADDRSTRLEN]) {
    const char *host = strchrnul(peer, ':');
    host += *host != '\0';
    const size_t bracket = *host == '[' ? 1 : strncmp(host, "%5B", 3) == 0 ? 3 : 0;
    host += bracket;
    (void)snprintf(out, INET6_ADDRSTRLEN, "%.*s", (int)strcspn(host, bracket ? "]%" : ":"), host);
}

void desk_leave(struct desk *desk, struct slip *slip, const char *peer) {
    read_host(peer, slip->caller);
    slip->next = NULL;
    pthread_mutex_lock(&desk->lock);
    struct slip **last = &desk->first;
    while (*last)
        last = &(*last)->next;
    *last = slip;
    pthread_mutex_unlock(&desk->lock);
    uv_async_send(&desk->wake);
}
