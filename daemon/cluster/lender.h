/* The RAM that this node has lent: proto/peer.proto says what a loan is. Any thread but the loop's,
 * which these wait for.
 *
 * Invariants:
 * - A page is charged before it is taken, so the pool is never exceeded.
 * - A request reaches only the loans of the user and the job, or the series, that it names.
 * - A whole copy never changes, and a series has one at most of each step.
 * - What is not charged, a loan's stamps, is about a sixteenth of its pages at most. */
#pragma once

#include <pthread.h>

#include "common/relay.h"
#include "daemon/cluster/ledger.h"
#include "proto/peer.pb-c.h"

struct lender {
    const struct node_config *config;
    struct ledger ledger;
    pthread_mutex_t lock;
    struct lent *loans;
    struct lent *ended; /* their memory is freed once the lock is */
    /* Seconds in which the daemon has run, so that one that was suspended blames no borrower. */
    double clock, looked;
};

/* The loop's thread. */
void lender_open(struct lender *lender, uv_loop_t *loop, struct levels *levels,
                 const struct node_config *config);

void lender_end_all(struct lender *lender);

/* Renews and ends loans, and fills in the welcome's bytes. */
gradd_code lender_greet(struct lender *lender, const Gradd__V1__Greeting *greeting,
                        Gradd__V1__Welcome *out, gradd_error *error);

/* `answer` has room for a page, and gets a length. */
gradd_code lender_serve(struct lender *lender, enum relay_kind kind,
                        const Gradd__V1__LoanRequest *request, ProtobufCBinaryData *answer,
                        gradd_error *error);

/* Ends the loans whose borrower has been silent for too long. Call it at least once a second. */
void lender_expire(struct lender *lender);

struct debtor {
    uint64_t instance;
    char node[PEER_ADDRESS_SIZE];
    uint64_t bytes;
};

/* The daemons that have loans; at most `room` of them. Returns how many. */
size_t lender_list(struct lender *lender, struct debtor *out, size_t room);
