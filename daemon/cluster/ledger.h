/* What is lent, as charges to the host's pool. The accounts are the loop's, so each of these waits
 * for the loop. One thread at a time, and never the loop's, unless a function says so. */
#pragma once

#include <semaphore.h>
#include <uv.h>

#include "daemon/memory/levels.h"

struct ledger {
    struct levels *levels;
    uint64_t pool_bytes;
    _Atomic uint64_t lent_bytes; /* any thread may read it */
    uv_async_t wake;
    struct ledger_task *_Atomic task;
    sem_t done;
};

/* The loop's thread, which in the end closes `wake`. */
void ledger_open(struct ledger *ledger, uv_loop_t *loop, struct levels *levels, uint64_t bytes);

/* Makes a loan's account, which is zero at first, hold this much. It counts towards the quotas as a
 * job of that user does. Only more can be refused. */
gradd_code ledger_set(struct ledger *ledger, struct account *account, uid_t uid, uint64_t bytes,
                      gradd_error *error);

/* What a new loan could have. */
uint64_t ledger_free(struct ledger *ledger);
