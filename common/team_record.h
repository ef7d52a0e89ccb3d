/* The part of a job's memory (job_memory.h) that ties it to the jobs of the other ranks, its team.
 * With it, a new runner finds its way back, and finishes a step that the team has decided. */
#pragma once

#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/bounds.h"

enum { TEAM_SECRET_SIZE = 16 };

/* Where the coordinator listens, and who this job is to it. */
struct team_place {
    uint32_t rank, world_size; /* as the launcher numbered them */
    char address[INET6_ADDRSTRLEN];
    uint16_t port;
    uint8_t secret[TEAM_SECRET_SIZE];
};

/* What the coordinator keeps, so that a new runner can be it. */
struct roll {
    uint64_t epoch;  /* rises with each membership; 0 until all have come */
    uint64_t agreed; /* the last word that every member brought to a meeting */
    bool left_out[MAX_RANKS];
};

struct team_record {
    /* gradd's, but for the port, which the first runner to listen chooses. */
    struct team_place place;
    uint32_t hosting, loopback; /* it is rank 0; and all ranks are on this node */
    uint32_t joined;

    /* The runner's. */
    struct roll roll;
    uint32_t rank, world_size; /* among those that are left */
    uint32_t synced;           /* the tensors whose weights have been rank 0's */
    _Atomic uint64_t bytes_sent;
    /* The job's `decision` is ready to be carried out, and the team may have committed it. */
    _Atomic uint32_t prepared;
    uint64_t vote;            /* what it brought to that meeting */
    uint64_t gradients_print; /* if not 0, what they were when the trainer got them back */
    _Atomic uint32_t over;
    char ending[1020];          /* why */
    uint8_t marks[MAX_TENSORS]; /* of all ranks together */
};
