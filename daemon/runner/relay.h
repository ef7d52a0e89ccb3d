/* A runner's end of its lanes (common/relay.h). Any thread. A call waits for a free lane, and then
 * for the node's `peer_call_timeout` at most. Errors name the peer. */
#pragma once

#include "common/error.h"
#include "common/regions.h"
#include "common/relay.h"

/* Once, before any other. With no peers it has no lanes. */
void relay_start(uint32_t peer_count);
uint32_t relay_peer_count(void);

/* A place in a peer's RAM. */
struct remote {
    uint32_t peer;
    uint64_t copy; /* 0 for the job's pages */
};

struct peer_description relay_describe(uint32_t peer);

/* These two take whole pages. A reservation calls `progress` as it goes. */
gradd_code relay_reserve(struct remote at, struct span span, void (*progress)(void *context),
                         void *context, gradd_error *error);
gradd_code relay_discard(struct remote at, struct span span, gradd_error *error);

/* These two stay within a page. */
gradd_code relay_write(struct remote at, struct span span, const void *data, gradd_error *error);
gradd_code relay_read(struct remote at, struct span span, void *out, gradd_error *error);

gradd_code relay_commit(struct remote at, struct copy_steps kept, const void *label, size_t size,
                        gradd_error *error);
gradd_code relay_find(uint32_t peer, struct copy_steps among, void *label, size_t size,
                      gradd_error *error);
gradd_code relay_forget(uint32_t peer, struct copy_steps kept, gradd_error *error);
