/* What a team's members say of their jobs, and what follows from it. Every member draws the same
 * conclusions. Pure functions, but for the first. */
#pragma once

#include "common/job_memory.h"

/* What a member asks of the others, in the order in which they serve it. */
enum want { WANT_JOIN, WANT_RECORD, WANT_STATE, WANT_NOTHING };

struct wish {
    enum want want;
    struct span room; /* for WANT_RECORD */
};

struct standing {
    uint64_t digest;
    struct progress progress;
    struct holding holding;
    struct fetched fetched;
    uint64_t room;
    uint32_t want;
    uint32_t rank; /* the launcher's */
    uint32_t late, has_tensors;
    uint32_t is_guest; /* so it has no record, and no sums of a window */
};

struct standing standing_of(const struct job_control *control, struct wish wish);

struct standings {
    struct standing of[MAX_RANKS];
    uint32_t count;
    bool replicas;
};

/* A member with the newest step; null if no job is resumable. */
const struct standing *standings_newest(const struct standings *all);

/* Whether the member has that step. */
bool standings_is_level(const struct standings *all, uint32_t member);

/* Fails if the jobs are not of one run, or are at different steps and cannot catch up. */
gradd_code standings_check(const struct standings *all, gradd_error *error);

/* The member whose record this one should have, which may be itself. It also sends what every
 * member has whole: weights, counts and a window's sums. */
uint32_t standings_donor(const struct standings *all, uint32_t member);

struct outlook standings_outlook(const struct standings *all, uint32_t member);
