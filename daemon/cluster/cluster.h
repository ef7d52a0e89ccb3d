/* This node among its peers: what it knows of them, what it lends them, and its jobs' way to what
 * they lend. All that waits for the network is on other threads. The loop's thread only, unless a
 * function says otherwise. */
#pragma once

#include "daemon/cluster/peer.h"
#include "daemon/cluster/service.h"

/* A job whose loans are kept alive. Zero it at first. */
struct cluster_member {
    struct borrower job;
    struct cluster_member *next, **link;
};

struct cluster {
    const struct node_config *config;
    struct levels *levels;
    uint64_t instance;
    char node[PEER_ADDRESS_SIZE];
    struct tls tls;
    struct lender lender;
    struct desk desk;
    struct service *service; /* null without `listen` */
    struct peer *peers;      /* as in the config */
    uint32_t peer_count;
    uv_async_t news;
    uv_work_t stop;
    _Atomic bool stopping;

    pthread_mutex_t lock; /* never held while anything else is waited for */
    pthread_cond_t changed;
    struct cluster_member *members;
    size_t member_count, lanes;
};

/* Leaves `out` null for a node that has neither `listen` nor `peers`. */
gradd_code cluster_start(uv_loop_t *loop, struct levels *levels, const struct node_config *config,
                         struct cluster **out, gradd_error *error);
/* Once every runner has gone. The loop runs until it has been freed. */
void cluster_stop(struct cluster *cluster);

/* A job may leave that has never entered. */
void cluster_enter(struct cluster *cluster, struct cluster_member *member);
void cluster_leave(struct cluster *cluster, struct cluster_member *member);

/* The job's name has changed, and with it its series. */
void cluster_rename(struct cluster *cluster, struct cluster_member *member, uint64_t series);
/* Any thread. Gives `job` the series that it has now. */
void cluster_follow(struct cluster *cluster, struct borrower *job);

/* Any thread. Tells every peer that a job has arrived or left, as soon as it answers. */
void cluster_notify(struct cluster *cluster, struct notice notice);

/* Not the loop's thread. Greets the peers now, and waits for those that answer promptly. */
void cluster_refresh(struct cluster *cluster);

/* Any thread. */
struct peer_facts cluster_facts(struct cluster *cluster, uint32_t peer);

/* Gives the peer levels the room and the figures that were last heard of. */
void cluster_update_levels(struct cluster *cluster);

/* Any thread. Counts the threads of cluster/ that cluster_stop() must wait for. */
void cluster_count_lane(struct cluster *cluster, int change);

/* For the other files of cluster/, under the lock: waits for a change. False once that time
 * (monotonic_seconds()) has come, or the cluster is stopping. */
bool cluster_wait(struct cluster *cluster, double until);
