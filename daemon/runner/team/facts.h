/* What a team's members must agree on. They compare digests, and only if those differ do two of
 * them write the facts out, so that the error can name the difference. The main thread only. */
#pragma once

#include "daemon/runner/memory.h"

/* Why the members meet. Up to TO_CATCH_UP, they may be at different steps. */
enum occasion {
    TO_FORM,
    TO_SETTLE,
    TO_JOIN,
    TO_END_JOIN,
    TO_CATCH_UP,
    TO_SYNC,
    TO_END_SYNC,
    TO_COMPARE_WEIGHTS,
    TO_EXCHANGE,
    TO_SHARE_WEIGHTS,
    TO_SHARE_STEP,
    TO_ADD_SHARDS,
    TO_COMMIT,
    TO_SPREAD,
    TO_END_SPREAD
};

/* Of a sync: the first tensor whose weights are sent. */
struct agenda {
    const struct memory *memory;
    enum occasion occasion;
    uint32_t first_tensor;
};

uint64_t facts_digest(struct agenda agenda);

/* A subject and a value for each fact, each ending in a NUL. Free it; null without memory. */
char *facts_text(struct agenda agenda, size_t *size);

struct testimony {
    uint32_t rank;
    const char *text;
    size_t size;
};

/* Fails, with the first difference. */
gradd_code facts_compare(struct testimony first, struct testimony second, gradd_error *error);
