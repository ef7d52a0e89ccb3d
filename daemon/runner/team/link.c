#include "daemon/runner/team/link.h"

#include <arpa/inet.h>
#include <errno.h>
#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>

#include "common/util.h"

struct frame {
    uint32_t kind, size;
};

void link_open(struct link *link, int fd, size_t longest) {
    *link = (struct link){.fd = fd, .longest = longest};
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

void link_close(struct link *link) {
    cleanup_close(&link->fd);
    free(link->in.bytes);
    free(link->out.bytes);
    *link = (struct link){.fd = -1};
}

static bool make_room(struct link *link, struct queue *queue, size_t size) {
    if (queue->begin && queue->room - queue->end < size) {
        memmove(queue->bytes, queue->bytes + queue->begin, queue->end - queue->begin);
        queue->end -= queue->begin;
        queue->begin = 0;
    }
    if (queue->room - queue->end >= size)
        return true;
    const size_t room = max_u64(queue->end + size, 2 * queue->room);
    char *bytes = realloc(queue->bytes, room);
    if (bytes)
        *queue = (struct queue){bytes, queue->begin, queue->end, room};
    link->broken |= !bytes;
    return bytes != NULL;
}

void link_add(struct link *link, const void *data, size_t size) {
    if (link->fd < 0 || link->broken || !size || !make_room(link, &link->out, size))
        return;
    memcpy(link->out.bytes + link->out.end, data, size);
    link->out.end += size;
}

void link_begin(struct link *link, enum message_kind kind, size_t size) {
    link_add(link, &(struct frame){kind, (uint32_t)size}, sizeof(struct frame));
}

void link_flush(struct link *link) {
    for (struct queue *out = &link->out; out->begin < out->end;) {
        const ssize_t count =
            send(link->fd, out->bytes + out->begin, out->end - out->begin, MSG_NOSIGNAL);
        if (count < 0 && errno == EAGAIN)
            return;
        /* Reading finds out that it is broken, after whatever had arrived before that. */
        out->begin = count < 0 ? out->end : out->begin + (size_t)count;
    }
}

void link_send(struct link *link, enum message_kind kind, const void *data, size_t size) {
    link_begin(link, kind, size);
    link_add(link, data, size);
    link_flush(link);
}

bool link_receive(struct link *link, struct message *out) {
    struct queue *in = &link->in;
    while (link->fd >= 0 && !link->broken) {
        struct frame frame = {0};
        const size_t held = in->end - in->begin;
        if (held >= sizeof frame)
            memcpy(&frame, in->bytes + in->begin, sizeof frame);
        const size_t whole = sizeof frame + frame.size;
        if (held >= whole) {
            *out = (struct message){frame.kind, frame.size, in->bytes + in->begin + sizeof frame};
            in->begin += whole;
            return true;
        }
        link->broken = frame.size > link->longest;
        if (link->broken || !make_room(link, in, max_u64(whole - held, 4 * KIB)))
            return false;
        const ssize_t count = recv(link->fd, in->bytes + in->end, in->room - in->end, 0);
        if (count < 0 && errno == EAGAIN)
            return false;
        link->broken = count <= 0;
        in->end += count > 0 ? (size_t)count : 0;
    }
    return false;
}

short link_events(const struct link *link) {
    return link->out.begin < link->out.end ? POLLIN | POLLOUT : POLLIN;
}

bool link_address(const struct link *link, char address[INET6_ADDRSTRLEN]) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } own = {.v6 = {0}};
    getsockname(link->fd, &own.any, &(socklen_t){sizeof own});
    const struct in6_addr *wide = &own.v6.sin6_addr;
    if (own.any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(wide)) {
        inet_ntop(AF_INET6, wide, address, INET6_ADDRSTRLEN);
        return !IN6_IS_ADDR_LOOPBACK(wide);
    }
    const uint8_t *narrow =
        own.any.sa_family == AF_INET6 ? wide->s6_addr + 12 : (const uint8_t *)&own.v4.sin_addr;
    inet_ntop(AF_INET, narrow, address, INET6_ADDRSTRLEN);
    return narrow[0] != IN_LOOPBACKNET;
}

double clock_read(struct clock *clock) {
    const double now = monotonic_seconds();
    clock->now += fmin(now - clock->read_at, 5e-3 * TICK_MS);
    clock->read_at = now;
    return clock->now;
}
