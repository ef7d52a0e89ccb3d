/* The part of a job's memory (job_memory.h) that ties it to the jobs of the other ranks, its team.
 * With it, a new runner finds its way back, and finishes a step that the team has decided. */
#pragma once

#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/bounds.h"
#include "common/holding.h"

enum {
    TEAM_SECRET_SIZE = 16,
    LIBRARY_PATH_SIZE = 1024,
    STAGING_REASON_SIZE = 512,
    COMPRESSION_REASON_SIZE = 256
};

/* Where the coordinator listens, and who this job is to it. */
struct team_place {
    uint32_t rank, world_size; /* as the launcher numbered them, and then the guests */
    char address[INET6_ADDRSTRLEN];
    uint16_t port;
    uint8_t secret[TEAM_SECRET_SIZE];
    uint32_t apart;  /* it shares no state with the other ranks of its node */
    uint32_t late;   /* it asks to be let into a team that is training */
    uint32_t on_gpu; /* as in Join */
    uint64_t node;   /* the same for the ranks of one daemon */
    char nccl_library[LIBRARY_PATH_SIZE];
};

/* How far a job's holding is settled. Until it is, the job holds everything. */
enum { HOLDING_OPEN, HOLDING_WANTED, HOLDING_SETTLED };

/* What the coordinator keeps, so that a new runner can be it. */
struct roll {
    uint64_t epoch;  /* rises with each membership; 0 until all have come */
    uint64_t agreed; /* the last word that every member brought to a meeting */
    bool left_out[MAX_RANKS];
};

/* How the members' jobs stand to each other, as this one last saw it. See Standing in gradd.proto.
 */
struct outlook {
    uint32_t situation; /* a gradd_situation */
    uint32_t behind, donor;
    uint64_t newest_steps, record_size;
    double newest_at; /* when that step was reached */
};

/* A member's record that has been fetched, for the state to follow. */
struct fetched {
    uint64_t completed_steps, history;
    uint64_t offset, size;
    uint32_t author, valid;
};

/* The last meeting of a Join or a Sync. If the team has agreed on `vote`, that request is done. */
struct pledge {
    uint64_t request, vote;
};

/* Of ranks that step alone: the merge that follows the last step. */
struct merge {
    uint64_t attempt;      /* whose mean is in "reduced"; or 0 */
    uint32_t tensors;      /* of that */
    _Atomic uint64_t step; /* the job's completed steps, once the team has committed it */
};

/* Of a job that is a parameter server without a trainer (servers.h); otherwise all zero. */
struct guest_record {
    uint32_t is_one;
    uint32_t place;     /* in communication.servers */
    uint8_t patron[16]; /* the id of rank 0's job */
};

struct team_record {
    /* gradd's, but for the port, which the first runner to listen chooses. */
    struct team_place place;
    uint32_t hosting, loopback; /* it is rank 0; and all ranks are on this node */
    uint32_t joined;
    struct guest_record guest;
    char farewell[640]; /* why gradd has shut the door, after "rank N"; empty if the trainer did */

    /* The runner's. */
    struct roll roll;
    uint32_t rank, world_size; /* among those that are left; guests are not counted */
    uint32_t synced;           /* the tensors whose weights have been rank 0's */
    /* Join settles it, as it is wanted if that suits the others. A job with tensors keeps it. */
    struct holding holding;
    uint32_t holding_is;
    uint32_t will_spread; /* of the prepared step */
    /* The last step's weights may not have reached every member, so it has not been answered. */
    _Atomic uint32_t spreading;
    _Atomic uint64_t bytes_sent;
    _Atomic uint64_t early_bytes, resent_bytes; /* as in JobInfo */
    /* The job's `decision` is ready to be carried out, and the team may have committed it. */
    _Atomic uint32_t prepared;
    uint64_t vote;            /* what it brought to that meeting */
    uint64_t gradients_print; /* if not 0, what they were when the trainer got them back */
    uint32_t welcomed;        /* its Join is done */
    struct pledge pledge;
    struct outlook outlook;
    struct fetched fetched;
    struct merge merge;
    _Atomic uint64_t averaging; /* the Sync whose mean of the weights every member has */
    /* Of exchanges with other nodes: what was sent, and what dense gradients would have taken. */
    _Atomic uint64_t coded_bytes, dense_bytes;
    uint32_t compression; /* the method in use */
    char compression_reason[COMPRESSION_REASON_SIZE];
    double residual_norm;
    uint32_t uses_nccl;
    char staging_reason[STAGING_REASON_SIZE]; /* why not, if it should */
    _Atomic uint32_t over;
    char ending[1020];          /* why */
    uint8_t marks[MAX_TENSORS]; /* of all ranks together */
};

/* Whether a step has begun that may yet be finished, so that the job is not as any step left it. */
static inline bool team_is_in_step(const struct team_record *record) {
    return record->prepared || record->spreading;
}

static inline struct holding team_holding(const struct team_record *record) {
    return record->holding_is == HOLDING_SETTLED ? record->holding
                                                 : (struct holding){0, WHOLE_HOLDING};
}
