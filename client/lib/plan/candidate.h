/* One way to train, and what it is predicted to cost. Plain values. Any thread. */
#pragma once

#include "client/lib/plan/request.h"

enum { MAX_STAGES = 64 };

/* Ranks that hold one replica are neighbours: those that share a stage are the closest. */
struct layout {
    enum strategy strategy;
    uint32_t replicas, stages, tensor_ranks;
    bool by_size;                   /* whether the stages are even in memory, and not in time */
    uint16_t first[MAX_STAGES + 1]; /* each stage's first block, and then their count */
};

static inline bool layout_is_split(const struct layout *layout) {
    return layout->strategy > STRATEGY_DATA_PARALLEL;
}

/* Slices are exchanged at the step, and through the host. */
static inline bool layout_may_overlap(const struct layout *layout) {
    return layout->replicas > 1 && !layout_is_split(layout);
}

static inline bool layout_is_pipelined(const struct layout *layout) {
    return layout->stages > 1 && layout->strategy != STRATEGY_MODEL_PARALLEL;
}

/* The jobs of one process, each of which is a rank to the daemon. */
static inline uint32_t layout_parts(const struct layout *layout) {
    return layout->strategy == STRATEGY_MODEL_PARALLEL ? layout->stages : 1;
}

enum place {
    PLACE_NEAR, /* on the model's device, as far as there is room */
    PLACE_OFFLOADED,
    PLACE_RELEASING,
    PLACE_MAPPED,
};

enum route {
    ROUTE_DIRECT,
    ROUTE_RING,
    ROUTE_TREE,
    ROUTE_HIERARCHICAL,
    ROUTE_GOSSIP,
    ROUTE_SERVERS
};

/* What is chosen. The passes depend only on those before STATE. */
enum dimension {
    DIM_LAYOUT, /* its number */
    DIM_DTYPE,
    DIM_MICRO_BATCH,
    DIM_CHECKPOINT_RATIO,
    DIM_COMPRESSION_RATIO,
    DIM_STATE,
    DIM_PLACE,
    DIM_SHARDING,
    DIM_ROUTE,
    DIM_METHOD,
    DIM_LOCAL_STEPS,
    DIM_OVERLAP,
    DIMENSIONS,
};

/* Of the rank, or with model_parallel the GPU, that has the most to hold. */
struct passes {
    double parameters, trainable;
    double late;                   /* the share of the gradient that backward finishes last */
    double bytes;                  /* the peak of activations and of gradients on their way */
    double seconds;                /* for one update */
    double backward_seconds;       /* of the last micro-batch */
    double bytes_sent;             /* between stages, by a node */
    uint64_t micro_batches, steps; /* to an update: passes, and calls of step() */
    uint32_t checkpointed;
    bool rehearsed;
};

/* Bytes are of a node, or of one GPU. */
struct footprint {
    double trainers, jobs, gpu, disks[MAX_DISKS];
    double host_limit; /* of one job; 0 unless state goes to disk */
    double gpu_share;
    double update_seconds, disk_seconds;
    double lacking; /* 0 if it fits */
    double needed;
    const char *lacking_level;
};

struct exchange {
    double bytes_sent;    /* by the busiest node, in an update */
    double meeting_bytes; /* that the coordinator's node sends besides */
    double seconds, meeting_seconds;
};

struct candidate {
    double of[DIMENSIONS];
    const struct layout *layout;
    struct passes passes;
    struct footprint footprint;
    struct exchange exchange;
    double seconds; /* from one update to the next */
    double score;   /* seconds per sample, weighed by what it risks and asks of the script */
};

static inline enum dtype dtype_of(const struct candidate *candidate) {
    return (enum dtype)candidate->of[DIM_DTYPE];
}

static inline double samples_of(const struct candidate *candidate) {
    return candidate->of[DIM_MICRO_BATCH] * (double)candidate->passes.micro_batches *
           candidate->layout->replicas;
}

static inline bool steps_alone(const struct candidate *candidate) {
    return candidate->of[DIM_LOCAL_STEPS] > 1 || candidate->of[DIM_ROUTE] == ROUTE_GOSSIP;
}

static inline bool is_lossy_method(const struct candidate *candidate) {
    return candidate->of[DIM_METHOD] > METHOD_NONE;
}

/* How the replicas of one slice lie on the nodes. */
struct spread {
    double slices, replicas; /* on one node: different slices, and the replicas of each */
    double nodes;            /* that have a replica of a slice */
};

struct spread spread_of(const struct machine *machine, const struct layout *layout);

/* What the daemon makes of the algorithm "auto". */
static inline enum route usual_route(const struct machine *machine) {
    return machine->ranks_per_node > MOST_DIRECT_RANKS ? ROUTE_RING : ROUTE_DIRECT;
}

/* The samples that each replica takes for an update. */
uint64_t replica_batch(const struct request *request, const struct layout *layout);

/* A part's forward and backward on one rank, as the figures alone predict them. */
double part_seconds(const struct request *request, const struct part *part, double samples,
                    enum dtype dtype);

/* Each fills its part of the candidate, and needs those before it. */
void predict_passes(const struct request *request, struct candidate *candidate);
void predict_footprint(const struct request *request, struct candidate *candidate);
void predict_exchange(const struct request *request, struct candidate *candidate);

/* Sets all that the candidate decides in `config`, which starts as the user's. */
void candidate_configure(const struct request *request, const struct candidate *candidate,
                         struct job_config *config);

/* What a transfer needs to keep the link full. */
uint64_t bucket_mb_for(const struct request *request);
