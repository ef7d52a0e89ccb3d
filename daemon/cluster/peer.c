#include "daemon/cluster/peer.h"

#include <grpc/byte_buffer.h>
#include <grpc/support/alloc.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "daemon/cluster/cluster.h"
#include "daemon/log.h"

/* Seconds from one greeting to the next. After a failure they double, from the first to the last.
 */
#define GREETING_PAUSE 1.0
#define FIRST_RETRY_PAUSE 0.05
#define LAST_RETRY_PAUSE 2.0
#define REFUSED_PAUSE 10.0 /* gRPC logs each failed handshake at both ends */
enum { TICK_MS = 100, PROBES = 4 };

const char *peer_state_name(enum peer_state state) {
    static const char *const names[] = {"connecting", "up",           "down",
                                        "refused",    "incompatible", "self"};
    return names[state];
}

Gradd__V1__Borrower borrower_message(const struct borrower *job) {
    Gradd__V1__Borrower message = GRADD__V1__BORROWER__INIT;
    message.uid = job->uid;
    message.id = (ProtobufCBinaryData){JOB_ID_SIZE, (uint8_t *)job->id};
    message.series = job->series;
    return message;
}

static gpr_timespec after(double seconds) {
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                        gpr_time_from_micros((int64_t)(seconds * 1e6), GPR_TIMESPAN));
}

/* The error has gRPC's own code, and what it or the peer said. */
static gradd_code exchange(struct peer *peer, const char *method, const ProtobufCMessage *request,
                           const ProtobufCMessageDescriptor *type, struct wire_arena *arena,
                           const void **answer, gradd_error *error) {
    struct cluster *cluster = peer->cluster;
    const double timeout = cluster->config->cluster.call_timeout;
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    pthread_mutex_lock(&cluster->lock);
    grpc_call *call =
        grpc_channel_create_call(peer->channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                 grpc_slice_from_static_string(method), NULL, after(timeout), NULL);
    pthread_mutex_unlock(&cluster->lock);
    grpc_byte_buffer *outgoing = wire_pack(request);
    grpc_byte_buffer *incoming = NULL;
    grpc_metadata_array initial = {0};
    grpc_metadata_array trailing = {0};
    grpc_status_code status = GRPC_STATUS_INTERNAL;
    grpc_slice details = grpc_empty_slice();
    const grpc_op ops[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {GRPC_OP_SEND_MESSAGE, .data.send_message = {outgoing}},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&initial}},
        {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&incoming}},
        {GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {&trailing, &status, &details, NULL}},
    };
    if (grpc_call_start_batch(call, ops, COUNT_OF(ops), call, NULL) == GRPC_CALL_OK)
        while (grpc_completion_queue_next(queue, after(TICK_MS / 1000.0), NULL).type !=
               GRPC_OP_COMPLETE)
            if (cluster->stopping)
                grpc_call_cancel(call, NULL);

    *answer = NULL;
    if (status == GRPC_STATUS_DEADLINE_EXCEEDED)
        error_set(error, GRADD_UNAVAILABLE, "it did not answer within %s",
                  text_seconds(timeout).text);
    else if (status != GRPC_STATUS_OK)
        error_set(error, status == GRPC_STATUS_CANCELLED ? GRADD_UNAVAILABLE : (gradd_code)status,
                  "%.*s", (int)min_u64(GRPC_SLICE_LENGTH(details), 800),
                  (const char *)GRPC_SLICE_START_PTR(details));
    else if (!incoming || !(*answer = wire_unpack(arena, type, incoming, error)))
        error_set(error, GRADD_INTERNAL, "its answer makes no sense");
    grpc_slice_unref(details);
    grpc_metadata_array_destroy(&initial);
    grpc_metadata_array_destroy(&trailing);
    grpc_byte_buffer_destroy(outgoing);
    grpc_byte_buffer_destroy(incoming);
    grpc_call_unref(call);
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    return *answer ? GRADD_OK : error->code;
}

gradd_code peer_call(struct peer *peer, const char *method, const ProtobufCMessage *request,
                     struct wire_arena *arena, const Gradd__V1__LoanAnswer **answer,
                     gradd_error *error) {
    struct cluster *cluster = peer->cluster;
    pthread_mutex_lock(&cluster->lock);
    while (peer->facts.state == PEER_CONNECTING && !cluster->stopping)
        pthread_cond_wait(&cluster->changed, &cluster->lock);
    const bool is_up = peer->facts.state == PEER_UP;
    if (!is_up)
        error_set(error, GRADD_PEER_LOST, "the peer %s is %s: %s", peer->address,
                  peer_state_name(peer->facts.state), peer->facts.reason);
    pthread_mutex_unlock(&cluster->lock);
    if (!is_up)
        return GRADD_PEER_LOST;
    gradd_code code = exchange(peer, method, request, &gradd__v1__loan_answer__descriptor, arena,
                               (const void **)answer, error);
    if (code == GRADD_OK)
        return code;
    if (code != GRADD_NOT_FOUND && code != GRADD_RESOURCE_EXHAUSTED && code != GRADD_ALREADY_EXISTS)
        code = GRADD_PEER_LOST;
    return FAIL(error, code, "the peer %s: %.850s", peer->address, error->message);
}

gradd_code peer_order(struct peer *peer, const Gradd__V1__Order *order, struct wire_arena *arena,
                      const Gradd__V1__Outcome **outcome, gradd_error *error) {
    const struct peer_facts facts =
        cluster_facts(peer->cluster, (uint32_t)(peer - peer->cluster->peers));
    if (facts.state != PEER_CONNECTING && facts.state != PEER_UP && facts.state != PEER_SELF)
        return FAIL(error, GRADD_UNAVAILABLE, "it is %s: %s", peer_state_name(facts.state),
                    facts.reason);
    return exchange(peer, PEER_SERVICE "Carry", &order->base, &gradd__v1__outcome__descriptor,
                    arena, (const void **)outcome, error);
}

/* A greeting, with copies of what it names. */
struct letter {
    Gradd__V1__Greeting greeting;
    struct entry {
        struct notice job;
        Gradd__V1__Borrower borrower;
        Gradd__V1__Notice notice;
    } * entries;
};

static Gradd__V1__Notice *add_entry(struct entry *entry, struct notice job) {
    entry->job = job;
    entry->borrower = borrower_message(&entry->job.job);
    gradd__v1__notice__init(&entry->notice);
    entry->notice.job = &entry->borrower;
    entry->notice.forget_copies = job.forget_copies;
    entry->notice.arrived = job.arrived;
    return &entry->notice;
}

/* Under the lock. gRPC's allocator: if this much is not to be had, gRPC cannot go on either. */
static struct letter write_letter(const struct peer *peer) {
    const struct cluster *cluster = peer->cluster;
    struct letter letter = {
        GRADD__V1__GREETING__INIT,
        gpr_malloc((cluster->member_count + peer->notice_count) * sizeof(struct entry))};
    Gradd__V1__Greeting *greeting = &letter.greeting;
    greeting->protocol = PEER_PROTOCOL;
    greeting->instance = cluster->instance;
    greeting->node = (char *)cluster->node;
    greeting->living = gpr_malloc(cluster->member_count * sizeof(Gradd__V1__Borrower *));
    greeting->notices = gpr_malloc(peer->notice_count * sizeof(Gradd__V1__Notice *));
    struct entry *entry = letter.entries;
    for (const struct cluster_member *member = cluster->members; member; member = member->next)
        greeting->living[greeting->n_living++] =
            add_entry(entry++, (struct notice){.job = member->job})->job;
    for (size_t i = 0; i < peer->notice_count; i++)
        greeting->notices[greeting->n_notices++] = add_entry(entry++, peer->notices[i]);
    return letter;
}

static void free_letter(struct letter *letter) {
    gpr_free(letter->greeting.living);
    gpr_free(letter->greeting.notices);
    gpr_free(letter->entries);
}

/* gRPC tells a failed handshake from a failed connection only in words. */
static void explain(const gradd_error *failure, struct peer_facts *facts) {
    static const struct {
        const char *sign;
        enum peer_state state;
        const char *reason;
    } known[] = {
        {"certificate verify failed", PEER_REFUSED,
         "its certificate has expired, or is not from this node's tls.ca; give every node a "
         "certificate of one authority"},
        {"is not in peer certificate", PEER_REFUSED,
         "its certificate is not for that host; name the peer as its subjectAltName does"},
        {"andshake", PEER_REFUSED, "it does not complete TLS; see that a gradd listens there"},
        /* In TLS 1.3 the caller has finished before its own certificate is checked. */
        {"last error: UNAVAILABLE", PEER_REFUSED,
         "it hangs up, as it does if this node's certificate is not from its tls.ca; see its log"},
        {"Connection refused", PEER_DOWN, "nothing listens there; start its gradd, with `listen`"},
    };
    const bool incompatible =
        failure->code == GRADD_FAILED_PRECONDITION || failure->code == GRADD_UNIMPLEMENTED;
    facts->state = incompatible ? PEER_INCOMPATIBLE : PEER_DOWN;
    const char *reason = failure->message;
    for (size_t i = 0; i < COUNT_OF(known) && reason == failure->message; i++) {
        if (failure->code == GRADD_UNAVAILABLE && strstr(failure->message, known[i].sign)) {
            facts->state = known[i].state;
            reason = known[i].reason;
        }
    }
    text_printable(facts->reason, sizeof facts->reason, reason);
}

/* Returns the seconds that it took. */
static double greet(struct peer *peer, const Gradd__V1__Greeting *greeting,
                    struct peer_facts *facts) {
    struct wire_arena arena __attribute__((cleanup(wire_arena_free))) = {0};
    const Gradd__V1__Welcome *welcome;
    gradd_error failure;
    const double started = monotonic_seconds();
    exchange(peer, PEER_SERVICE "Greet", &greeting->base, &gradd__v1__welcome__descriptor, &arena,
             (const void **)&welcome, &failure);
    const double seconds = monotonic_seconds() - started;
    if (!welcome) {
        explain(&failure, facts);
        return seconds;
    }
    text_printable(facts->version, sizeof facts->version, welcome->version);
    if (welcome->protocol != PEER_PROTOCOL) {
        error_set(&failure, GRADD_FAILED_PRECONDITION,
                  "it speaks version %u of the peer protocol, not %d; run one release of gradd on "
                  "every node",
                  welcome->protocol, PEER_PROTOCOL);
        explain(&failure, facts);
        return seconds;
    }
    const bool is_self = welcome->instance == peer->cluster->instance;
    facts->state = is_self ? PEER_SELF : PEER_UP;
    *facts->reason = '\0';
    facts->instance = welcome->instance;
    facts->pool_bytes = is_self ? 0 : min_u64(welcome->pool_bytes, UINT64_C(1) << 60);
    facts->free_bytes = min_u64(welcome->free_bytes, facts->pool_bytes);
    facts->page_bytes = min_u64(welcome->page_bytes, facts->pool_bytes);
    facts->copy_bytes = min_u64(welcome->copy_bytes, facts->pool_bytes);
    return seconds;
}

static void measure_bandwidth(struct peer *peer, Gradd__V1__Greeting greeting,
                              struct peer_facts *facts) {
    AUTO_FREE uint8_t *page = calloc(1, PAGE_BYTES);
    greeting.padding = (ProtobufCBinaryData){PAGE_BYTES, page};
    double least = INFINITY;
    for (int i = 0; page && i < PROBES && facts->state == PEER_UP; i++)
        least = fmin(least, greet(peer, &greeting, facts));
    if (page && facts->state == PEER_UP)
        facts->bytes_per_second = PAGE_BYTES / fmax(least - facts->least_round_trip, least / 10);
}

/* The least of a few; fewer if they are slow. */
static double time_greetings(struct peer *peer, const Gradd__V1__Greeting *greeting,
                             double patience, struct peer_facts *facts) {
    const double until = monotonic_seconds() + patience;
    double least = greet(peer, greeting, facts);
    for (int i = 1; i < PROBES && facts->state == PEER_UP && monotonic_seconds() < until; i++)
        least = fmin(least, greet(peer, greeting, facts));
    return least;
}

gradd_code peer_measure(struct peer *peer, struct link_figures *out, gradd_error *error) {
    enum { FEWEST_BYTES = 32 << 10, MOST_BYTES = 2 << 20, GROWTH = 4 };
    const double long_enough = 0.05;
    uint8_t *padding = calloc(1, MOST_BYTES);
    if (!padding)
        return FAIL_NO_MEMORY(error);
    Gradd__V1__Greeting greeting = GRADD__V1__GREETING__INIT;
    greeting.protocol = PEER_PROTOCOL;
    greeting.instance = peer->cluster->instance;
    greeting.node = peer->cluster->node;
    struct peer_facts facts = {0};
    out->round_trip = time_greetings(peer, &greeting, long_enough, &facts);
    /* A slow link is not made to carry what a fast one needs. */
    double seconds = 0;
    for (size_t size = FEWEST_BYTES;
         size <= MOST_BYTES && seconds < out->round_trip + long_enough && facts.state == PEER_UP;
         size *= GROWTH) {
        greeting.padding = (ProtobufCBinaryData){size, padding};
        seconds = time_greetings(peer, &greeting, 2 * (out->round_trip + long_enough), &facts);
        out->bytes_per_second = (double)size / fmax(seconds - out->round_trip, seconds / 10);
    }
    free(padding);
    if (facts.state != PEER_UP)
        return FAIL(error, GRADD_UNAVAILABLE, "it is %s: %s", peer_state_name(facts.state),
                    facts.reason);
    return GRADD_OK;
}

static void visit(struct peer *peer, const Gradd__V1__Greeting *greeting,
                  struct peer_facts *facts) {
    if (facts->state != PEER_UP) { /* this one pays for the connection */
        greet(peer, greeting, facts);
        if (facts->state != PEER_UP)
            return;
    }
    const double seconds = greet(peer, greeting, facts);
    if (facts->state != PEER_UP)
        return;
    facts->round_trip = seconds;
    if (facts->least_round_trip == 0 || seconds < facts->least_round_trip)
        facts->least_round_trip = seconds;
    if (peer->wants_bandwidth && facts->pool_bytes && facts->bytes_per_second == 0)
        measure_bandwidth(peer, *greeting, facts);
}

/* A new one looks the name up again, and waits for no connection that has died in silence. */
static void replace_channel(struct peer *peer) {
    char target[PEER_ADDRESS_SIZE + 8];
    (void)snprintf(target, sizeof target, "dns:///%s", peer->address);
    grpc_channel *fresh =
        grpc_channel_create(target, peer->cluster->tls.client, tls_channel_args());
    pthread_mutex_lock(&peer->cluster->lock);
    grpc_channel *old = peer->channel;
    peer->channel = fresh;
    pthread_mutex_unlock(&peer->cluster->lock);
    if (old)
        grpc_channel_destroy(old);
}

/* One greeting, and what follows from it. */
static enum peer_state take_turn(struct peer *peer) {
    struct cluster *cluster = peer->cluster;
    pthread_mutex_lock(&cluster->lock);
    struct letter letter = write_letter(peer);
    struct peer_facts facts = peer->facts;
    peer->begun++;
    peer->begun_at = monotonic_seconds();
    pthread_mutex_unlock(&cluster->lock);

    const enum peer_state before = facts.state;
    if (before != PEER_UP && before != PEER_CONNECTING)
        replace_channel(peer);
    visit(peer, &letter.greeting, &facts);
    if (facts.state != before && !cluster->stopping)
        log_event("the peer %s is %s%s%s", peer->address,
                  facts.state == PEER_SELF ? "this daemon" : peer_state_name(facts.state),
                  *facts.reason ? ": " : "", facts.reason);

    pthread_mutex_lock(&cluster->lock);
    peer->facts = facts;
    peer->ended++;
    const size_t heard = facts.state == PEER_UP ? letter.greeting.n_notices : 0;
    if (heard)
        memmove(peer->notices, peer->notices + heard,
                (peer->notice_count -= heard) * sizeof *peer->notices);
    pthread_cond_broadcast(&cluster->changed);
    pthread_mutex_unlock(&cluster->lock);
    free_letter(&letter);
    uv_async_send(&cluster->news);
    return facts.state;
}

static void *watch(void *argument) {
    struct peer *peer = argument;
    struct cluster *cluster = peer->cluster;
    double retry = FIRST_RETRY_PAUSE;
    for (enum peer_state state; !cluster->stopping && (state = take_turn(peer)) != PEER_SELF;) {
        const double pause = state == PEER_UP     ? GREETING_PAUSE
                             : state == PEER_DOWN ? retry
                                                  : fmin(retry * 5, REFUSED_PAUSE);
        retry = state == PEER_UP ? FIRST_RETRY_PAUSE : fmin(2 * retry, LAST_RETRY_PAUSE);
        const double until = monotonic_seconds() + pause;
        pthread_mutex_lock(&cluster->lock);
        while (peer->wanted <= peer->begun && cluster_wait(cluster, until)) {
        }
        pthread_mutex_unlock(&cluster->lock);
    }
    return NULL;
}

gradd_code peer_start(struct peer *peer, gradd_error *error) {
    replace_channel(peer);
    const int failure = pthread_create(&peer->watcher, NULL, watch, peer);
    if (failure)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED, "cannot start a thread: %s; see `ulimit -a`",
                    strerror(failure));
    return GRADD_OK;
}

void peer_stop(struct peer *peer) {
    pthread_join(peer->watcher, NULL);
    grpc_channel_destroy(peer->channel);
    free(peer->notices);
}
