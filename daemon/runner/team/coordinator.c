#include "daemon/runner/team/coordinator.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "common/servers.h"
#include "common/util.h"
#include "daemon/runner/team/link.h"
#include "daemon/runner/team/offers.h"

/* Connections that have yet to say who they are. The oldest makes way for a new one. */
enum { STRANGERS = MAX_RANKS };

struct seat {
    struct link link;
    double heard_at;
    double late_since; /* it has been left out, and waits to be let in again; or 0 */
    double closed_at;  /* its link has closed, and it is irreplaceable; or 0 */
    bool irreplaceable, arrived;
    char *brought;
    uint64_t size;
};

struct coordinator {
    struct roll *roll;
    struct team_place place;
    struct team_config config;
    pthread_t thread;
    atomic_bool stopping;
    atomic_uint latecomers;
    int listener;

    struct clock clock;
    double beaten_at;
    double waiting_since; /* for the rest of a meeting, or of the first membership; or 0 */
    struct membership membership;
    gradd_error ending;
    struct seat seats[MAX_RANKS];
    struct offers offers;
    struct link strangers[STRANGERS];
    unsigned accepted;
};

#define FOR_EACH_MEMBER(rank, own)                                                                 \
    for (uint32_t rank = 0; (rank) < (own)->place.world_size; (rank)++)                            \
        if (!(own)->roll->left_out[rank])

static void dismiss(struct link *link, const char *why) {
    link_send(link, MESSAGE_ENDED, why, strlen(why));
    if (link->fd >= 0)
        shutdown(link->fd, SHUT_WR);
}

static void set_late(struct coordinator *own, struct seat *seat, bool late) {
    own->latecomers += (unsigned)late - (seat->late_since != 0);
    seat->late_since = late ? own->clock.now : 0;
}

static void turn_away(struct coordinator *own, struct seat *seat, const char *why) {
    if (seat->late_since != 0)
        dismiss(&seat->link, why);
    set_late(own, seat, false);
}

static void forget_arrivals(struct coordinator *own) {
    for (uint32_t rank = 0; rank < own->place.world_size; rank++) {
        own->seats[rank].arrived = false;
        offers_withdraw(&own->offers, rank);
    }
    if (own->roll->epoch)
        own->waiting_since = 0;
}

/* Calls off the meeting, and whatever the members are exchanging. */
static void regroup(struct coordinator *own) {
    struct membership *membership = &own->membership;
    bool whole = true;
    membership->count = 0;
    FOR_EACH_MEMBER (rank, own) {
        membership->ranks[membership->count++] = rank;
        whole &= own->seats[rank].link.fd >= 0;
    }
    membership->agreed = own->roll->agreed;
    membership->epoch = whole ? ++own->roll->epoch : 0;
    own->offers.rounds = 0;
    forget_arrivals(own);
    FOR_EACH_MEMBER (rank, own)
        link_send(&own->seats[rank].link, MESSAGE_MEMBERSHIP, membership, sizeof *membership);
}

static void leave_out(struct coordinator *own, uint32_t rank, const char *why) {
    const uint32_t trainers = own->place.world_size - team_guests(&own->config);
    const struct server_choice *server = team_server(&own->config, rank, own->place.world_size);
    uint32_t left = 0;
    FOR_EACH_MEMBER (other, own)
        left += other != rank && other < trainers;
    const uint64_t least = own->config.min_ranks ? own->config.min_ranks : trainers;
    if (own->ending.code != GRADD_OK)
        return;
    if (rank == 0 || server || left < least || !own->roll->epoch) {
        if (server && server_is_guest(server))
            error_set(&own->ending, GRADD_PEER_LOST, "the server %s %s", server->address, why);
        else if (server && rank)
            error_set(&own->ending, GRADD_PEER_LOST, "rank %u, which is a server, %s", rank, why);
        else
            error_set(&own->ending, GRADD_PEER_LOST, "rank %u%s %s%s", rank,
                      rank ? "" : ", which coordinates the job,", why,
                      rank && own->config.min_ranks && own->roll->epoch
                          ? ", which leaves fewer than fault_tolerance.min_ranks"
                          : "");
        FOR_EACH_MEMBER (other, own)
            dismiss(&own->seats[other].link, own->ending.message);
        for (uint32_t other = 0; other < own->place.world_size; other++)
            turn_away(own, &own->seats[other], own->ending.message);
        return;
    }
    gradd_error told;
    error_set(&told, GRADD_PEER_LOST, "rank %u %s, and the others have gone on without it", rank,
              why);
    own->roll->left_out[rank] = true;
    dismiss(&own->seats[rank].link, told.message);
    regroup(own);
}

static void admit(struct coordinator *own) {
    for (uint32_t rank = 0; rank < own->place.world_size; rank++) {
        own->roll->left_out[rank] &= own->seats[rank].late_since == 0;
        set_late(own, &own->seats[rank], false);
    }
    regroup(own);
}

static void conclude_if_whole(struct coordinator *own) {
    static const char padding[8];
    uint64_t size = 0;
    bool unanimous = true;
    FOR_EACH_MEMBER (rank, own) {
        const struct seat *seat = &own->seats[rank];
        if (!seat->arrived)
            return;
        size += sizeof size + round_up(seat->size, sizeof padding);
        unanimous = unanimous && (seat->size == VOTE_SIZE || seat->size == VOTE_AND_SAVE_SIZE) &&
                    memcmp(seat->brought, own->seats[0].brought, VOTE_SIZE) == 0;
    }
    if (unanimous) /* for a step, this store is the commit */
        own->roll->agreed = *(const uint64_t *)own->seats[0].brought;
    forget_arrivals(own);
    FOR_EACH_MEMBER (to, own) {
        struct link *link = &own->seats[to].link;
        link_begin(link, MESSAGE_VERDICT, size);
        FOR_EACH_MEMBER (rank, own) {
            const struct seat *seat = &own->seats[rank];
            link_add(link, &seat->size, sizeof seat->size);
            link_add(link, seat->brought, seat->size);
            link_add(link, padding, -seat->size % sizeof padding);
        }
        link_flush(link);
    }
}

static void arrive(struct coordinator *own, uint32_t rank, const char *data, uint64_t size) {
    struct seat *seat = &own->seats[rank];
    char *brought = realloc(seat->brought, size + 1);
    if (!brought) {
        leave_out(own, 0, "is out of memory");
        return;
    }
    seat->brought = memcpy(brought, data, seat->size = size);
    seat->arrived = true;
    if (own->waiting_since == 0)
        own->waiting_since = own->clock.now;
    conclude_if_whole(own);
}

static void call_round_if_any(struct coordinator *own) {
    size_t size;
    AUTO_FREE void *round =
        offers_match(&own->offers, own->membership.ranks, own->membership.count, &size);
    if (round)
        FOR_EACH_MEMBER (rank, own)
            link_send(&own->seats[rank].link, MESSAGE_ROUND, round, size);
}

/* If nobody is there to take it, the sender learns that from a membership. */
static void pass_on(struct coordinator *own, uint32_t from, struct message message) {
    struct envelope envelope = {UINT32_MAX, 0};
    if (message.size >= sizeof envelope)
        memcpy(&envelope, message.data, sizeof envelope);
    if (envelope.rank >= own->place.world_size || own->roll->left_out[envelope.rank])
        return;
    struct link *link = &own->seats[envelope.rank].link;
    envelope.rank = from;
    link_begin(link, message.kind, message.size);
    link_add(link, &envelope, sizeof envelope);
    link_add(link, message.data + sizeof envelope, message.size - sizeof envelope);
    link_flush(link);
}

static void let_go(struct coordinator *own, uint32_t rank, const char *text, size_t length) {
    char why[800];
    (void)snprintf(why, sizeof why, "%.*s", (int)length, text);
    leave_out(own, rank, why);
}

static void hear(struct coordinator *own, uint32_t rank, struct message message) {
    uint64_t epoch = 0;
    if (message.size >= sizeof epoch)
        memcpy(&epoch, message.data, sizeof epoch);
    const bool current = epoch && epoch == own->membership.epoch;
    if (message.kind == MESSAGE_ARRIVAL && current) {
        arrive(own, rank, message.data + sizeof epoch, message.size - sizeof epoch);
    } else if (message.kind == MESSAGE_OFFER && current) {
        offers_take(&own->offers, rank, message.data, message.size);
        call_round_if_any(own);
    } else if (message.kind == MESSAGE_WITHDRAWAL && current) {
        offers_withdraw(&own->offers, rank);
        link_send(&own->seats[rank].link, MESSAGE_WITHDRAWAL, NULL, 0);
    } else if (message.kind == MESSAGE_FAILURE && current) {
        if (message.size > sizeof epoch)
            let_go(own, rank, message.data + sizeof epoch, message.size - sizeof epoch);
        else
            regroup(own);
    } else if (message.kind == MESSAGE_QUESTION || message.kind == MESSAGE_ANSWER) {
        pass_on(own, rank, message);
    } else if (message.kind == MESSAGE_ADMISSION && current) {
        admit(own);
    } else if (message.kind == MESSAGE_LEAVING) {
        let_go(own, rank, message.data, message.size);
    }
}

static void hear_beat(struct coordinator *own, struct seat *seat, struct message message) {
    const bool irreplaceable = beat_says_irreplaceable(message);
    if (irreplaceable != seat->irreplaceable)
        own->beaten_at = -INFINITY; /* so that a member knows of rank 0 before its first step */
    seat->irreplaceable = irreplaceable;
}

static bool is_in(const struct coordinator *own, uint32_t rank) {
    return own->ending.code == GRADD_OK && !own->roll->left_out[rank];
}

static void serve_member(struct coordinator *own, uint32_t rank) {
    struct seat *seat = &own->seats[rank];
    link_flush(&seat->link);
    for (struct message message; link_receive(&seat->link, &message);) {
        seat->heard_at = own->clock.now;
        if (message.kind == MESSAGE_BEAT)
            hear_beat(own, seat, message);
        else if (is_in(own, rank))
            hear(own, rank, message);
        else if (message.kind == MESSAGE_LEAVING)
            turn_away(own, seat, "this rank has left");
    }
    if (!seat->link.broken)
        return;
    link_close(&seat->link); /* it may yet come back, or its next runner */
    seat->closed_at = seat->irreplaceable ? own->clock.now : 0;
    set_late(own, seat, false);
    if (is_in(own, rank))
        regroup(own);
}

static bool knows_secret(const struct coordinator *own, const struct hello *hello) {
    unsigned difference = 0; /* in the same time, however much of it is right */
    for (size_t i = 0; i < TEAM_SECRET_SIZE; i++)
        difference |= hello->secret[i] ^ own->place.secret[i];
    return !difference;
}

static gradd_code check_hello(const struct coordinator *own, struct message message,
                              struct hello *hello, gradd_error *error) {
    memcpy(hello, message.data, min_u64(message.size, sizeof *hello));
    if (message.kind != MESSAGE_HELLO || !knows_secret(own, hello))
        return FAIL(error, GRADD_PEER_LOST, "the coordinator refused this rank's secret");
    if (hello->protocol != TEAM_PROTOCOL)
        return FAIL(
            error, GRADD_PEER_LOST,
            "this rank's gradd speaks protocol %u, but rank 0's speaks %d; install the same "
            "version on every node",
            hello->protocol, TEAM_PROTOCOL);
    if (hello->world_size != own->place.world_size || hello->rank >= hello->world_size)
        return FAIL(error, GRADD_PEER_LOST, "this is rank %u of %u, but rank 0 is one of %u",
                    hello->rank, hello->world_size, own->place.world_size);
    if (own->ending.code != GRADD_OK)
        return FAIL(error, GRADD_PEER_LOST, "%s", own->ending.message);
    if (own->roll->left_out[hello->rank] && !hello->late)
        return FAIL(error, GRADD_PEER_LOST,
                    "rank %u was lost, and the others have gone on without it", hello->rank);
    return GRADD_OK;
}

static void serve_stranger(struct coordinator *own, struct link *link) {
    struct message message;
    struct hello hello = {0};
    gradd_error refusal;
    if (!link_receive(link, &message)) {
        if (link->broken)
            link_close(link);
        return;
    }
    if (check_hello(own, message, &hello, &refusal) != GRADD_OK) {
        dismiss(link, refusal.message);
        return;
    }
    struct seat *seat = &own->seats[hello.rank];
    dismiss(&seat->link, "another process has joined as this rank; give each a RANK of its own");
    link_close(&seat->link);
    seat->link = *link;
    seat->link.longest = LONGEST_MESSAGE / 8; /* at most two bring more than a little */
    seat->heard_at = own->clock.now;
    seat->closed_at = 0;
    seat->irreplaceable = false;
    *link = (struct link){.fd = -1};
    char address[INET6_ADDRSTRLEN];
    if (link_address(&seat->link, address))
        memcpy(own->membership.outer_address, address, sizeof address);
    set_late(own, seat, own->roll->left_out[hello.rank]);
    if (is_in(own, hello.rank))
        regroup(own);
    serve_member(own, hello.rank);
}

static void check_latecomers(struct coordinator *own) {
    for (struct seat *seat = own->seats; seat < own->seats + own->place.world_size; seat++) {
        if (own->clock.now - seat->heard_at > own->config.peer_timeout)
            turn_away(own, seat, "this rank gave no sign of life for fault_tolerance.peer_timeout");
        if (own->clock.now - seat->late_since > own->config.step_timeout)
            turn_away(own, seat,
                      "the other ranks began no accumulation window within "
                      "fault_tolerance.step_timeout, so this one was not let in");
    }
}

static void check_deadlines(struct coordinator *own) {
    const struct team_config *config = &own->config;
    const double now = own->clock.now;
    const bool overdue = own->waiting_since != 0 && now - own->waiting_since > config->step_timeout;
    uint32_t late[MAX_RANKS];
    uint32_t late_count = 0;
    char why[128];
    FOR_EACH_MEMBER (rank, own) {
        const struct seat *seat = &own->seats[rank];
        if (overdue && (own->roll->epoch ? !seat->arrived : seat->link.fd < 0))
            late[late_count++] = rank;
        if (seat->closed_at != 0 && now - seat->closed_at > REDIAL_SECONDS) {
            leave_out(own, rank, LOST_FOR_GOOD);
            return;
        }
        if (seat->heard_at != 0 && now - seat->heard_at > config->peer_timeout) {
            (void)snprintf(why, sizeof why,
                           "gave no sign of life for fault_tolerance.peer_timeout (%g s)",
                           config->peer_timeout);
            leave_out(own, rank, why);
            return;
        }
    }
    for (uint32_t i = 0; i < late_count; i++) {
        (void)snprintf(why, sizeof why, "did not come within fault_tolerance.step_timeout (%g s)",
                       config->step_timeout);
        leave_out(own, late[i], why);
    }
    if (now - own->beaten_at < beat_interval(config->peer_timeout))
        return;
    own->beaten_at = now;
    check_latecomers(own);
    const struct beat beat = {own->seats[0].irreplaceable};
    for (uint32_t rank = 0; rank < own->place.world_size; rank++)
        if (!own->roll->left_out[rank] || own->seats[rank].late_since != 0)
            link_send(&own->seats[rank].link, MESSAGE_BEAT, &beat, sizeof beat);
}

/* Returns how many members are connected. */
static unsigned serve(struct coordinator *own) {
    struct pollfd events[1 + MAX_RANKS + STRANGERS] = {{own->listener, POLLIN, 0}};
    struct pollfd *of_seats = events + 1;
    struct pollfd *of_strangers = of_seats + own->place.world_size;
    const unsigned strangers = min_u64(own->accepted, STRANGERS);
    for (uint32_t i = 0; i < own->place.world_size; i++)
        of_seats[i] = (struct pollfd){own->seats[i].link.fd, link_events(&own->seats[i].link), 0};
    for (unsigned i = 0; i < strangers; i++)
        of_strangers[i] = (struct pollfd){own->strangers[i].fd, POLLIN, 0};
    poll(events, (nfds_t)(of_strangers + strangers - events), TICK_MS);
    clock_read(&own->clock);

    unsigned connected = 0;
    for (uint32_t i = 0; i < own->place.world_size; i++) {
        if (of_seats[i].revents)
            serve_member(own, i);
        connected += own->seats[i].link.fd >= 0;
    }
    for (unsigned i = 0; i < strangers; i++)
        if (of_strangers[i].revents)
            serve_stranger(own, &own->strangers[i]);
    const int fd =
        events->revents ? accept4(own->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
    if (fd >= 0) {
        struct link *link = &own->strangers[own->accepted++ % STRANGERS];
        link_close(link);
        link_open(link, fd, LONGEST_HELLO);
    }
    if (own->ending.code == GRADD_OK)
        check_deadlines(own);
    return connected;
}

static void *coordinate(void *argument) {
    struct coordinator *own = argument;
    while (!own->stopping)
        serve(own);
    leave_out(own, 0, "has left");
    for (const double since = own->clock.now; own->clock.now - since < 1 && serve(own);)
        continue;
    return NULL;
}

static int bind_to(const void *address, socklen_t size) {
    AUTO_CLOSE int fd = socket(((const struct sockaddr *)address)->sa_family,
                               SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return bind(fd, address, size) == 0 && listen(fd, MAX_RANKS) == 0 ? take_fd(&fd) : -1;
}

static bool listen_on(struct team_record *record, uint16_t wanted, int *fd) {
    const in_port_t port = htons(wanted);
    struct sockaddr_in6 wide = {AF_INET6, .sin6_port = port};
    const struct sockaddr_in narrow = {
        AF_INET, port, .sin_addr = {htonl(record->loopback ? INADDR_LOOPBACK : INADDR_ANY)}};
    if ((record->loopback || (*fd = bind_to(&wide, sizeof wide)) < 0) &&
        (*fd = bind_to(&narrow, sizeof narrow)) < 0)
        return false;
    getsockname(*fd, (struct sockaddr *)&wide, &(socklen_t){sizeof wide});
    record->place.port = ntohs(wide.sin6_port); /* which lies where sin_port does */
    return true;
}

/* From the range's end, because the engines start at its beginning: a new runner needs the same. */
static gradd_code listen_for_members(struct team_record *record, struct port_range ports, int *fd,
                                     gradd_error *error) {
    if (record->place.port || !ports.first)
        return listen_on(record, record->place.port, fd)
                   ? GRADD_OK
                   : FAIL(error, GRADD_PEER_LOST, "cannot listen for the other ranks: %m");
    for (unsigned port = ports.last; port >= ports.first; port--)
        if (listen_on(record, (uint16_t)port, fd))
            return GRADD_OK;
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "cannot listen for the other ranks on any port of communication.port_range, %u-%u "
                "(%m); widen it",
                ports.first, ports.last);
}

gradd_code coordinator_start(struct team_record *record, const struct team_config *config,
                             struct coordinator **out, gradd_error *error) {
    AUTO_CLOSE int listener = -1;
    TRY(listen_for_members(record, config->ports, &listener, error));
    struct coordinator *own = calloc(1, sizeof *own);
    if (!own)
        return FAIL_NO_MEMORY(error);
    own->roll = &record->roll;
    own->place = record->place;
    own->place.world_size = min_u64(own->place.world_size, MAX_RANKS);
    own->config = *config;
    own->listener = listener;
    const double now = clock_read(&own->clock);
    own->waiting_since = own->roll->epoch ? 0 : now;
    for (unsigned i = 0; i < MAX_RANKS; i++)
        own->seats[i] = (struct seat){{.fd = -1}, .heard_at = own->roll->epoch ? now : 0};
    for (unsigned i = 0; i < STRANGERS; i++)
        own->strangers[i].fd = -1;
    if ((errno = pthread_create(&own->thread, NULL, coordinate, own))) {
        free(own);
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED, "cannot start a thread: %m; see `ulimit -u`");
    }
    take_fd(&listener);
    *out = own;
    return GRADD_OK;
}

bool coordinator_has_latecomers(const struct coordinator *own) { return own->latecomers > 0; }

void coordinator_stop(struct coordinator *own) {
    if (!own)
        return;
    own->stopping = true;
    pthread_join(own->thread, NULL);
    close(own->listener);
    for (unsigned i = 0; i < MAX_RANKS; i++) {
        link_close(&own->seats[i].link);
        free(own->seats[i].brought);
        offers_withdraw(&own->offers, i);
    }
    for (unsigned i = 0; i < STRANGERS; i++)
        link_close(&own->strangers[i]);
    free(own);
}
