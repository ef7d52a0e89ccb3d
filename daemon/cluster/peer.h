/* Another daemon, as this one calls it. Each has a thread that greets it once a second, which keeps
 * its facts fresh and this node's loans there alive. Private to cluster/, but for the facts and
 * peer_measure(). */
#pragma once

#include <pthread.h>

#include "common/job_memory.h"
#include "common/wire.h"
#include "proto/peer.pb-c.h"

enum peer_state {
    PEER_CONNECTING, /* the first greeting has not ended */
    PEER_UP,
    PEER_DOWN,
    PEER_REFUSED, /* one end does not accept the other's certificate */
    PEER_INCOMPATIBLE,
    PEER_SELF,
};

const char *peer_state_name(enum peer_state state);

/* But for the first two, they are as it last answered, and zero before that. */
struct peer_facts {
    enum peer_state state;
    char reason[512];
    char version[32];
    uint64_t instance;
    double round_trip, least_round_trip; /* seconds */
    double bytes_per_second;             /* measured only for a level that gives none */
    uint64_t pool_bytes, free_bytes, page_bytes, copy_bytes;
};

/* A job, as a lender knows it. */
struct borrower {
    uid_t uid;
    uint8_t id[JOB_ID_SIZE];
    uint64_t series;
};

/* As a Notice. */
struct notice {
    struct borrower job;
    bool forget_copies, arrived;
};

struct peer {
    struct cluster *cluster;
    const char *address;
    bool wants_bandwidth;
    pthread_t watcher;

    /* Under the cluster's lock. */
    grpc_channel *channel;
    struct peer_facts facts;
    uint64_t begun, ended, wanted; /* greetings */
    double begun_at;
    struct notice *notices; /* that it has yet to hear of */
    size_t notice_count;
};

gradd_code peer_start(struct peer *peer, gradd_error *error);
/* Once the cluster is stopping. */
void peer_stop(struct peer *peer);

Gradd__V1__Borrower borrower_message(const struct borrower *job);

/* One call, which waits for `peer_call_timeout` at most, and not at all for a peer that is known to
 * be down. The answer lies in `arena`. The error names the peer. */
gradd_code peer_call(struct peer *peer, const char *method, const ProtobufCMessage *request,
                     struct wire_arena *arena, const Gradd__V1__LoanAnswer **answer,
                     gradd_error *error);

/* Likewise, and the peer may be this daemon. GRADD_UNAVAILABLE if it is out of reach. */
gradd_code peer_order(struct peer *peer, const Gradd__V1__Order *order, struct wire_arena *arena,
                      const Gradd__V1__Outcome **outcome, gradd_error *error);

struct link_figures {
    double round_trip, bytes_per_second;
};

/* Not the loop's thread. Times greetings that say nothing, for a fraction of a second. */
gradd_code peer_measure(struct peer *peer, struct link_figures *out, gradd_error *error);
