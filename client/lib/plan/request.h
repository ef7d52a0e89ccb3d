/* What the planner is asked. docs/planning.md describes its JSON. Any thread. */
#pragma once

#include <string.h>

#include "client/lib/plan/machine.h"
#include "client/lib/plan/workload.h"

/* In the order of their words. */
enum lossy {
    LOSSY_STATE = 1,
    LOSSY_WEIGHTS = 2,
    LOSSY_ACTIVATIONS = 4,
    LOSSY_COMPRESSION = 8,
    LOSSY_LOCAL_STEPS = 16,
    LOSSY_GOSSIP = 32,
    LOSSY_ALL = 63,
};
#define LOSSY_WORDS                                                                                \
    "[\"state\", \"weights\", \"activations\", \"compression\", \"local_steps\", \"gossip\"]"

struct request {
    struct workload model;
    struct machine machine;
    uint64_t batch, batch_per_rank; /* samples to an update; the second stands in for the first */
    uint64_t allow;                 /* of enum lossy */
    uint64_t strategies;            /* a bit for each enum strategy; 0 if none was named */
    uint64_t ignore_limits;
    char optimizer[32];
    bool is_muon;
    double slots; /* of its state, for the mean parameter */
    struct job_config config;
    struct job_config given; /* the same, but all ones where the user has set nothing */
};

static inline bool is_given(const void *field) {
    uint64_t bits;
    memcpy(&bits, field, sizeof bits);
    return bits != UINT64_MAX;
}

/* Whether the user's config sets this field, which must be of 64 bits. */
#define IS_GIVEN(request, field) is_given(&(request)->given.field)

/* `out` is zeroed. Call workload_free() on its model even if this fails. */
gradd_code request_read(const char *text, struct request *out, gradd_error *error);
