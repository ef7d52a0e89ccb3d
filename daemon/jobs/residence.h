/* What a job has on its GPU: the choice of arrangement, the accounts, and the moves of its state.
 * The loop's thread only. The functions that take a job are for commands.c.
 *
 * A pooled job's segments lie in this order: resident, on the host, and nowhere yet. New state is
 * placed only at the first step, when the GPU shows how much the activations take. */
#pragma once

#include "daemon/jobs/catalog.h"
#include "daemon/jobs/waiter.h"
#include "daemon/memory/balance.h"
#include "daemon/memory/gpus.h"
#include "daemon/memory/placement.h"

struct job;

/* Zero it at first. */
struct residence {
    enum home home; /* of the job's GPU tensors; HOME_HOST while it has none */
    char gpu[GPU_UUID_SIZE];
    char offload_reason[256];
    struct gpu_pool *pool; /* of a pooled job */

    /* Charged: weights and gradients in the GPU's pool, and the segments in each pool. */
    uint64_t shared_bytes, device_bytes, host_bytes;
    uint32_t resident, placed; /* where the first two runs of segments end */
    uint32_t current;          /* the resident segments whose blocks have every buffer */
    bool settled;              /* the last Place succeeded, and nothing was added since */
    bool unstepped, held;      /* since the last Place; and whether that was `on_host` */

    struct costs *before; /* by segment, as of the catalog's `version` */
    uint64_t version;
    uint64_t free_bytes, free_when_full; /* of the whole GPU, as the runner last saw it */
    struct balance balance;

    /* The Place in progress. */
    struct placement_goal goal;
    struct waiter own, *caller;
};

/* A declaration's wishes, as checked values. */
struct gpu_request {
    const char *uuid; /* empty for tensors in host memory */
    const char *offload_reason;
};

/* Where to try the declaration's tensors first. */
gradd_code residence_choose(struct job *job, struct gpu_request request, enum home *out,
                            gradd_error *error);
/* Whether a declaration that the pool has refused, for this reason, may be offloaded instead. */
bool residence_fall_back(struct job *job, const char *reason);
/* Refuses state that the groups have just put in use, if the pools have no room for it. */
gradd_code residence_admit_state(struct job *job, gradd_error *error);
/* Charges the staged tensors' weights and gradients, if there is room for their state too. */
gradd_code residence_admit(struct job *job, gradd_error *error);
/* The runner has mapped the staged tensors, or else refused them. Comes before the catalog's. */
void residence_commit(struct job *job);
void residence_discard(struct job *job);

/* Whether the state must move before a step. */
bool residence_is_due(struct job *job);
gradd_code residence_place(struct job *job, bool on_host, struct waiter *waiter,
                           gradd_error *error);
/* Takes in what the runner measured during a step. */
void residence_observe(struct job *job, bool updated);

/* Makes an adopted or resumed job an offloaded one, on that GPU. */
void residence_adopt(struct residence *own, const char *gpu);

/* Whether all of the job's state is in the regions now. */
bool residence_is_fetched(const struct job *job);

/* Refuses a buffer that is not in the regions now. */
gradd_code residence_check_on_host(const struct job *job, uint32_t tensor, enum buffer buffer,
                                   gradd_error *error);

/* The share of the GPU tensors' elements that is resident. */
double residence_share(const struct residence *own, const struct catalog *catalog);

/* The runner is gone: refunds the GPU's pool. */
void residence_release(struct job *job);
