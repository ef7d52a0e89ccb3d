#include "daemon/runner/team/member.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/channel.h"
#include "common/crash.h"
#include "daemon/runner/waits.h"

struct round {
    struct round *next;
    size_t size;
    char data[];
};

struct member {
    struct job_control *control;
    struct team_place place;
    double timeout;
    pthread_t thread;
    int wake, bell;
    atomic_bool stopping;
    struct clock clock;
    double heard_at, beaten_at, dialled_at;
    double closed_at; /* the link has closed since rank 0 said that it is irreplaceable; or 0 */
    bool coordinator_irreplaceable;
    struct beat beat; /* the last that it sent */

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    struct link link;
    struct membership membership;
    struct engine *engine;
    char *verdict;
    size_t verdict_size;
    bool informed; /* a membership has come over this link */
    bool waiting, reporting, concluded, leaving;
    gradd_error ending;

    struct round *rounds; /* that have been called, and not begun */
    round_function *run_round;
    void *round_context;
    bool speculating; /* on an offer that no step waits for */
    bool withdrawing;

    answer_function *answer;
    void *answer_context;
    bool resting;
    bool asking; /* the question of this number may yet be answered */
    uint32_t questions;
    char *answered;
    size_t answered_size;
};

static void call_off(struct member *own) {
    own->membership.epoch = 0;
    if (own->engine)
        own->engine->type->abort(own->engine);
    while (own->rounds) {
        AUTO_FREE struct round *round = own->rounds;
        own->rounds = round->next;
    }
    if (own->speculating)
        eventfd_write(own->bell, 1);
    own->speculating = own->withdrawing = own->asking = false;
}

static void queue_round(struct member *own, struct message message) {
    struct round **last = &own->rounds;
    while (*last)
        last = &(*last)->next;
    if (!(*last = malloc(sizeof **last + message.size))) {
        own->link.broken = true;
        return;
    }
    **last = (struct round){.size = message.size};
    memcpy((*last)->data, message.data, message.size);
    eventfd_write(own->bell, 1);
}

static void end(struct member *own, int length, const char *why) {
    if (own->ending.code != GRADD_OK)
        return;
    struct team_record *record = &own->control->team;
    error_set(&own->ending, GRADD_PEER_LOST, "%.*s; %s", length < 800 ? length : 800, why,
              own->control->description.named
                  ? "start the ranks again, and they resume"
                  : "start the ranks again, with job= to lose no step next time");
    memcpy(record->ending, own->ending.message, sizeof record->ending);
    record->over = true;
    call_off(own);
}

static void send_enveloped(struct member *own, enum message_kind kind, struct envelope envelope,
                           const void *data, size_t size) {
    link_begin(&own->link, kind, sizeof envelope + size);
    link_add(&own->link, &envelope, sizeof envelope);
    link_add(&own->link, data, size);
}

static void open_envelope(struct member *own, struct message message) {
    struct envelope envelope;
    if (message.size < sizeof envelope)
        return;
    memcpy(&envelope, message.data, sizeof envelope);
    const char *data = message.data + sizeof envelope;
    const size_t size = message.size - sizeof envelope;
    if (message.kind == MESSAGE_QUESTION) {
        const bool at_rest = own->resting || own->waiting;
        size_t length = 0;
        AUTO_FREE void *answer =
            own->answer ? own->answer(own->answer_context, data, size, at_rest, &length) : NULL;
        send_enveloped(own, MESSAGE_ANSWER, envelope, answer, answer ? length : 0);
        link_flush(&own->link);
    } else if (own->asking && envelope.number == own->questions) {
        own->asking = false;
        if ((own->answered = malloc(size + 1)))
            memcpy(own->answered, data, own->answered_size = size);
    }
}

static void hear(struct member *own, struct message message) {
    own->heard_at = own->clock.now;
    own->closed_at = 0;
    if (message.kind == MESSAGE_BEAT) {
        own->coordinator_irreplaceable = beat_says_irreplaceable(message);
    } else if (message.kind == MESSAGE_ENDED) {
        end(own, (int)message.size, message.data);
    } else if (message.kind == MESSAGE_MEMBERSHIP && message.size == sizeof own->membership) {
        call_off(own);
        memcpy(&own->membership, message.data, message.size);
        own->informed = true;
        own->membership.count = min_u64(own->membership.count, MAX_RANKS);
        own->membership.outer_address[INET6_ADDRSTRLEN - 1] = '\0';
    } else if (message.kind == MESSAGE_ROUND && own->membership.epoch) {
        queue_round(own, message);
    } else if (message.kind == MESSAGE_QUESTION || message.kind == MESSAGE_ANSWER) {
        open_envelope(own, message);
    } else if (message.kind == MESSAGE_WITHDRAWAL) {
        own->withdrawing = false;
    } else if (message.kind == MESSAGE_VERDICT && !own->concluded &&
               !fault_point("verdict", ECONNRESET)) {
        char *verdict = realloc(own->verdict, message.size + 1);
        if (verdict)
            own->verdict = memcpy(verdict, message.data, own->verdict_size = message.size);
        own->concluded = verdict != NULL;
        own->link.broken |= !verdict;
    }
}

static bool is_irreplaceable(const struct member *own) {
    const uint32_t extents = min_u64(own->control->description.extent_count, MAX_EXTENTS);
    for (uint32_t i = 0; i < extents; i++)
        if (own->control->extents[i].home == HOME_POOL)
            return true;
    return false;
}

static void send_beat(struct member *own) {
    own->beaten_at = own->clock.now;
    own->beat.irreplaceable = is_irreplaceable(own);
    link_send(&own->link, MESSAGE_BEAT, &own->beat, sizeof own->beat);
}

/* A refusal shows as a broken link. */
static void dial(struct member *own) {
    const struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                                     .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    char port[8];
    (void)snprintf(port, sizeof port, "%u", own->place.port);
    own->dialled_at = own->clock.now;
    if (getaddrinfo(own->place.address, port, &numeric, &found) != 0)
        return;
    AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const bool started =
        connect(fd, found->ai_addr, found->ai_addrlen) == 0 || errno == EINPROGRESS;
    freeaddrinfo(found);
    if (!started)
        return;
    struct hello hello = {{0},
                          TEAM_PROTOCOL,
                          own->place.rank,
                          own->place.world_size,
                          own->place.late && !own->control->team.welcomed};
    memcpy(hello.secret, own->place.secret, sizeof hello.secret);
    link_open(&own->link, take_fd(&fd), LONGEST_MESSAGE);
    link_send(&own->link, MESSAGE_HELLO, &hello, sizeof hello);
    send_beat(own);
}

/* It stays until the coordinator has answered, so that it misses no verdict. */
static void leave(struct member *own, const char *why) {
    if (!own->leaving)
        link_send(&own->link, MESSAGE_LEAVING, why, strlen(why));
    own->leaving = true;
}

/* gradd ends an unnamed job whose trainer has died, which may be seen first. */
static const char *why_it_leaves(struct member *own) {
    const char *farewell = own->control->team.farewell;
    if (*farewell && memchr(farewell, '\0', sizeof own->control->team.farewell))
        return farewell;
    struct pollfd door = {RUNNER_DOOR_FD, POLLRDHUP, 0};
    return poll(&door, 1, 0) > 0 ? "has lost its trainer" : "has left";
}

/* Only gradd holds a guest's door, so a dying gradd shuts it too, a moment before the runner dies.
 * That must leave the seat for the next daemon. */
static bool is_shown_out(const struct member *own) {
    return !own->control->team.guest.is_one || *own->control->team.farewell;
}

static void tend(struct member *own) {
    const double now = clock_read(&own->clock);
    link_flush(&own->link);
    for (struct message message; link_receive(&own->link, &message);)
        hear(own, message);
    if (own->link.broken) {
        link_close(&own->link);
        if (own->coordinator_irreplaceable && own->closed_at == 0)
            own->closed_at = now;
        own->informed = false;
        call_off(own);
    }
    char why[256] = "this rank has left";
    if (now - own->heard_at > own->timeout) {
        (void)snprintf(why, sizeof why,
                       "rank 0, which coordinates the job at %s port %u, gave no sign of life for "
                       "fault_tolerance.peer_timeout (%g s)",
                       own->place.address, own->place.port, own->timeout);
        end(own, (int)strlen(why), why);
    } else if (own->closed_at != 0 && now - own->closed_at > REDIAL_SECONDS) {
        (void)snprintf(why, sizeof why, "rank 0, which coordinates the job, " LOST_FOR_GOOD);
        end(own, (int)strlen(why), why);
    } else if (own->link.fd < 0 && own->leaving) {
        end(own, (int)strlen(why), why);
    } else if (own->link.fd < 0 && now - own->dialled_at >= 1e-3 * TICK_MS / 2) {
        dial(own);
    } else if (now - own->beaten_at >= beat_interval(own->timeout) ||
               (!own->beat.irreplaceable && is_irreplaceable(own))) {
        send_beat(own);
    }
}

static void *keep_seat(void *argument) {
    struct member *own = argument;
    pthread_mutex_lock(&own->lock);
    own->heard_at = clock_read(&own->clock);
    bool unwanted = false;
    for (double stop_at = 0; own->ending.code == GRADD_OK;) {
        tend(own);
        pthread_cond_broadcast(&own->changed);
        stop_at = own->stopping && stop_at == 0 ? own->clock.now + 1 : stop_at;
        if (own->ending.code != GRADD_OK || (stop_at != 0 && own->clock.now > stop_at))
            break;
        struct pollfd events[] = {{own->link.fd, link_events(&own->link), 0},
                                  {own->wake, POLLIN, 0},
                                  {own->leaving ? -1 : RUNNER_DOOR_FD, POLLRDHUP, 0},
                                  {unwanted ? -1 : RUNNER_CHANNEL_FD, POLLRDHUP, 0}};
        pthread_mutex_unlock(&own->lock);
        poll(events, COUNT_OF(events), TICK_MS);
        if (events[1].revents)
            eventfd_read(own->wake, &(eventfd_t){0});
        pthread_mutex_lock(&own->lock);
        /* A daemon that is only stopping has left the job, and its seat, for the next one. */
        unwanted |= events[3].revents != 0;
        if ((unwanted && own->control->description.ended) ||
            (events[2].revents && is_shown_out(own)))
            leave(own, why_it_leaves(own));
        if (unwanted && own->speculating) /* it has little time, and may owe a checkpoint */
            call_off(own);
        if ((own->waiting || own->reporting || own->engine) && !unwanted)
            atomic_fetch_add(&own->control->heartbeat, 1);
    }
    link_close(&own->link);
    pthread_mutex_unlock(&own->lock);
    return NULL;
}

gradd_code member_start(struct job_control *control, const struct team_config *config,
                        struct member **out, gradd_error *error) {
    AUTO_CLOSE int wake = eventfd(0, EFD_CLOEXEC);
    AUTO_CLOSE int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct member *own = wake < 0 || bell < 0 ? NULL : malloc(sizeof *own);
    if (!own)
        return FAIL_NO_MEMORY(error);
    *own = (struct member){
        control,
        control->team.place,
        config->peer_timeout,
        .wake = wake,
        .bell = bell,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .link.fd = -1,
    };
    own->place.address[sizeof own->place.address - 1] = '\0';
    if ((errno = pthread_create(&own->thread, NULL, keep_seat, own))) {
        free(own);
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED, "cannot start a thread: %m; see `ulimit -u`");
    }
    take_fd(&wake);
    take_fd(&bell);
    *out = own;
    return GRADD_OK;
}

void member_leave(struct member *own, const char *why) {
    pthread_mutex_lock(&own->lock);
    leave(own, why);
    pthread_mutex_unlock(&own->lock);
    eventfd_write(own->wake, 1);
}

void member_stop(struct member *own) {
    if (!own)
        return;
    own->stopping = true;
    member_leave(own, why_it_leaves(own));
    pthread_join(own->thread, NULL);
    call_off(own);
    close(own->wake);
    close(own->bell);
    free(own->verdict);
    free(own);
}

static void await_news(struct member *own) {
    WAITING_FOR(PHASE_PEERS);
    own->waiting = true;
    pthread_cond_wait(&own->changed, &own->lock);
    own->waiting = false;
}

/* Unlocks. */
static gradd_code conclude(struct member *own, bool succeeded, gradd_error *error) {
    const gradd_error *ending = &own->ending;
    const gradd_code code = succeeded      ? GRADD_OK
                            : ending->code ? FAIL(error, ending->code, "%s", ending->message)
                                           : FAIL(error, TEAM_REGROUPS, "the ranks have changed");
    pthread_mutex_unlock(&own->lock);
    return code;
}

gradd_code member_await(struct member *own, struct membership *out, char address[INET6_ADDRSTRLEN],
                        gradd_error *error) {
    pthread_mutex_lock(&own->lock);
    while (own->ending.code == GRADD_OK && (!own->membership.epoch || own->leaving))
        await_news(own);
    *out = own->membership;
    if (out->epoch && !link_address(&own->link, address) && *out->outer_address)
        memcpy(address, out->outer_address, sizeof out->outer_address);
    return conclude(own, own->ending.code == GRADD_OK, error);
}

gradd_code member_ask_agreed(struct member *own, uint64_t *agreed, gradd_error *error) {
    pthread_mutex_lock(&own->lock);
    while (own->ending.code == GRADD_OK && !own->informed)
        await_news(own);
    *agreed = own->membership.agreed;
    return conclude(own, own->informed, error);
}

bool member_is_current(struct member *own, uint64_t epoch) {
    pthread_mutex_lock(&own->lock);
    const bool current = epoch && epoch == own->membership.epoch;
    pthread_mutex_unlock(&own->lock);
    return current;
}

void member_guard(struct member *own, uint64_t epoch, struct engine *engine) {
    pthread_mutex_lock(&own->lock);
    own->engine = engine;
    if (engine && epoch != own->membership.epoch)
        engine->type->abort(engine);
    pthread_mutex_unlock(&own->lock);
}

static void flush(struct member *own) {
    link_flush(&own->link);
    if (link_events(&own->link) & POLLOUT)
        eventfd_write(own->wake, 1);
}

void member_report_failure(struct member *own, uint64_t epoch, const char *farewell) {
    WAITING_FOR(PHASE_PEERS);
    pthread_mutex_lock(&own->lock);
    if (epoch && epoch == own->membership.epoch) {
        link_begin(&own->link, MESSAGE_FAILURE, sizeof epoch + strlen(farewell));
        link_add(&own->link, &epoch, sizeof epoch);
        link_add(&own->link, farewell, strlen(farewell));
        flush(own);
        /* Not at rest: the engine may still hold memory, and the GPU's stream. */
        own->reporting = true;
        while (own->ending.code == GRADD_OK && epoch == own->membership.epoch)
            pthread_cond_wait(&own->changed, &own->lock);
        own->reporting = false;
    }
    pthread_mutex_unlock(&own->lock);
}

void member_admit(struct member *own, uint64_t epoch) {
    pthread_mutex_lock(&own->lock);
    if (epoch == own->membership.epoch) {
        link_send(&own->link, MESSAGE_ADMISSION, &epoch, sizeof epoch);
        call_off(own);
    }
    pthread_mutex_unlock(&own->lock);
}

void member_offer(struct member *own, const struct offer *offer, round_function *run,
                  void *context) {
    const size_t size = sizeof *offer + (offer->final ? 0 : tensor_bits_size(offer->tensor_count));
    pthread_mutex_lock(&own->lock);
    own->run_round = run;
    own->round_context = context;
    own->speculating = offer->epoch == own->membership.epoch && !offer->final;
    if (offer->epoch == own->membership.epoch) {
        link_begin(&own->link, MESSAGE_OFFER, size);
        link_add(&own->link, offer, size);
        flush(own);
    } else {
        eventfd_write(own->bell, 1);
    }
    pthread_mutex_unlock(&own->lock);
}

int member_bell(const struct member *own) { return own->bell; }

/* With the lock, which it lets go of meanwhile, and for good if it fails. */
static gradd_code have_rounds(struct member *own, gradd_error *error) {
    while (own->rounds && own->run_round) {
        AUTO_FREE struct round *round = own->rounds;
        own->rounds = round->next;
        pthread_mutex_unlock(&own->lock);
        TRY(own->run_round(own->round_context, round->data, round->size, error));
        pthread_mutex_lock(&own->lock);
        own->speculating = false;
    }
    return GRADD_OK;
}

gradd_code member_attend(struct member *own, uint64_t epoch, bool withdrawing, gradd_error *error) {
    pthread_mutex_lock(&own->lock);
    eventfd_read(own->bell, &(eventfd_t){0});
    if (withdrawing && own->speculating && !own->rounds) {
        own->withdrawing = true;
        link_begin(&own->link, MESSAGE_WITHDRAWAL, sizeof epoch);
        link_add(&own->link, &epoch, sizeof epoch);
        flush(own);
        while (own->withdrawing)
            await_news(own);
    }
    TRY(have_rounds(own, error));
    own->speculating &= !withdrawing;
    return conclude(own, epoch == own->membership.epoch, error);
}

void member_rest(struct member *own, bool resting, answer_function *answer, void *context) {
    pthread_mutex_lock(&own->lock);
    own->resting = resting;
    own->answer = answer;
    own->answer_context = context;
    pthread_mutex_unlock(&own->lock);
}

gradd_code member_ask(struct member *own, uint32_t rank, const void *question, size_t size,
                      void **answer, size_t *length, gradd_error *error) {
    pthread_mutex_lock(&own->lock);
    while (own->ending.code == GRADD_OK && !own->informed)
        await_news(own);
    bool is_member = false;
    for (uint32_t i = 0; i < own->membership.count; i++)
        is_member |= own->membership.ranks[i] == rank;
    if (own->ending.code == GRADD_OK && !is_member) {
        pthread_mutex_unlock(&own->lock);
        return FAIL(error, GRADD_NOT_FOUND, "rank %u has been left out", rank);
    }
    if ((own->asking = own->ending.code == GRADD_OK)) {
        send_enveloped(own, MESSAGE_QUESTION, (struct envelope){rank, ++own->questions}, question,
                       size);
        flush(own);
    }
    while (own->asking)
        await_news(own);
    *answer = own->answered;
    *length = own->answered ? own->answered_size : 0;
    own->answered = NULL;
    return conclude(own, *answer != NULL, error);
}

static gradd_code read_verdict(const struct member *own, uint32_t count, struct verdict *out,
                               gradd_error *error) {
    uint64_t at = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t size = UINT64_MAX;
        if (at + sizeof size <= own->verdict_size)
            memcpy(&size, own->verdict + at, sizeof size);
        at += sizeof size;
        if (size > excess(own->verdict_size, at))
            return FAIL(error, GRADD_PEER_LOST, "the coordinator sent what makes no sense");
        out->data[i] = own->verdict + at;
        at += round_up(out->size[i] = size, sizeof size);
    }
    return GRADD_OK;
}

gradd_code member_meet(struct member *own, uint64_t epoch, const void *data, size_t size,
                       struct verdict *out, gradd_error *error) {
    pthread_mutex_lock(&own->lock);
    const uint32_t count = own->membership.count;
    own->concluded = false;
    if (epoch == own->membership.epoch) {
        link_begin(&own->link, MESSAGE_ARRIVAL, sizeof epoch + size);
        link_add(&own->link, &epoch, sizeof epoch);
        link_add(&own->link, data, size);
        flush(own);
    }
    for (;; await_news(own)) {
        TRY(have_rounds(own, error));
        if (own->concluded || epoch != own->membership.epoch)
            break;
    }
    TRY(conclude(own, own->concluded, error));
    return read_verdict(own, count, out, error);
}
