/* Rank 0's session, where its job has guests (common/servers.h): passes on to them what its trainer
 * asks. The loop's thread only.
 *
 * A request that all members meet for goes to the guests once the job has accepted it, and is
 * answered without waiting for them. Any other goes to them first, so their refusal changes nothing
 * here. Each waits for the orders before it. */
#pragma once

#include "common/wire.h"
#include "daemon/jobs/job.h"

/* Zero it at first. */
struct patron {
    struct job *job;
    struct batch *batch;   /* in flight */
    struct waiter *waiter; /* for the end of that */
    bool for_news;         /* it only asks how their checkpoints stand */
    enum { GUESTS_UNTOLD, GUESTS_FOLLOW, GUESTS_ASKED } stage; /* of the present request */
    gradd_error refusal;                                       /* once they have been asked */
};

/* For each new request. */
static inline void patron_reset(struct patron *patron) { patron->stage = GUESTS_UNTOLD; }

/* Before the job gets the request. If `waits` is set, call again when `retry` is told. */
gradd_code patron_prepare(struct patron *patron, struct job *job, const Gradd__V1__Request *request,
                          struct waiter *retry, bool *waits, gradd_error *error);

/* The job has accepted the request. */
void patron_follow(struct patron *patron, const Gradd__V1__Request *request);

/* The job has answered it. */
void patron_note_answer(struct patron *patron, bool succeeded);

/* The session lets go of the job. */
void patron_leave(struct patron *patron);
