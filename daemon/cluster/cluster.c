#include "daemon/cluster/cluster.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "daemon/log.h"

/* How long a job's start or end waits for a greeting. */
#define PROMPT_SECONDS 2.0
/* Beyond these, a peer that is down takes loans back by its own time-outs. */
enum { MOST_NOTICES = 4096 };

#define FOR_EACH_PEER(name, cluster)                                                               \
    for (struct peer * (name) = (cluster)->peers;                                                  \
         (name) < (cluster)->peers + (cluster)->peer_count; (name)++)

bool cluster_wait(struct cluster *cluster, double until) {
    const struct timespec time = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9)};
    return !cluster->stopping &&
           pthread_cond_clockwait(&cluster->changed, &cluster->lock, CLOCK_MONOTONIC, &time) == 0;
}

void cluster_count_lane(struct cluster *cluster, int change) {
    pthread_mutex_lock(&cluster->lock);
    cluster->lanes += change;
    pthread_cond_broadcast(&cluster->changed);
    pthread_mutex_unlock(&cluster->lock);
}

struct peer_facts cluster_facts(struct cluster *cluster, uint32_t peer) {
    pthread_mutex_lock(&cluster->lock);
    const struct peer_facts facts = cluster->peers[peer].facts;
    pthread_mutex_unlock(&cluster->lock);
    return facts;
}

void cluster_update_levels(struct cluster *cluster) {
    struct levels *levels = cluster->levels;
    for (struct disk *disk = levels->disks; disk < levels->disks + levels->disk_count; disk++) {
        if (!disk_is_peer(disk))
            continue;
        struct pool *pool = &disk->pool;
        const struct level_config *given = &cluster->config->levels.all[pool->number];
        const struct peer_facts facts = cluster_facts(cluster, disk->peer);
        uint64_t room = facts.state == PEER_UP ? facts.page_bytes + facts.free_bytes : 0;
        if (given->capacity_mb)
            room = min_u64(room, given->capacity_mb * MIB);
        pool->capacity = max_u64(room, pool->used);
        if (given->latency_us == 0)
            pool->level.latency_us = facts.least_round_trip * 1e6;
        if (given->bandwidth_mb_per_s == 0)
            pool->level.bandwidth_mb_per_s = facts.bytes_per_second / MIB;
    }
}

static void on_news(uv_async_t *news) {
    cluster_update_levels(CONTAINER_OF(news, struct cluster, news));
}

void cluster_enter(struct cluster *cluster, struct cluster_member *member) {
    pthread_mutex_lock(&cluster->lock);
    member->link = &cluster->members;
    if ((member->next = cluster->members))
        member->next->link = &member->next;
    cluster->members = member;
    cluster->member_count++;
    pthread_mutex_unlock(&cluster->lock);
}

void cluster_leave(struct cluster *cluster, struct cluster_member *member) {
    pthread_mutex_lock(&cluster->lock);
    if (member->link) {
        if ((*member->link = member->next))
            member->next->link = member->link;
        member->link = NULL;
        cluster->member_count--;
    }
    pthread_mutex_unlock(&cluster->lock);
}

void cluster_rename(struct cluster *cluster, struct cluster_member *member, uint64_t series) {
    pthread_mutex_lock(&cluster->lock);
    member->job.series = series;
    pthread_mutex_unlock(&cluster->lock);
}

void cluster_follow(struct cluster *cluster, struct borrower *job) {
    pthread_mutex_lock(&cluster->lock);
    for (const struct cluster_member *member = cluster->members; member; member = member->next)
        if (member->job.uid == job->uid && memcmp(member->job.id, job->id, JOB_ID_SIZE) == 0)
            job->series = member->job.series;
    pthread_mutex_unlock(&cluster->lock);
}

void cluster_notify(struct cluster *cluster, struct notice notice) {
    pthread_mutex_lock(&cluster->lock);
    FOR_EACH_PEER (peer, cluster) {
        if (peer->facts.state == PEER_SELF || peer->notice_count == MOST_NOTICES)
            continue;
        struct notice *all = reallocarray(peer->notices, peer->notice_count + 1, sizeof *all);
        if (all) {
            peer->notices = all;
            all[peer->notice_count++] = notice;
        }
        if (notice.arrived && peer->facts.state <= PEER_UP)
            peer->wanted = peer->begun + 1;
    }
    pthread_cond_broadcast(&cluster->changed);
    pthread_mutex_unlock(&cluster->lock);
}

void cluster_refresh(struct cluster *cluster) {
    uint64_t wanted[MAX_PEERS] = {0};
    const double now = monotonic_seconds();
    pthread_mutex_lock(&cluster->lock);
    FOR_EACH_PEER (peer, cluster) {
        const bool is_slow = peer->ended < peer->begun &&
                             (now - peer->begun_at > PROMPT_SECONDS || peer->facts.state > PEER_UP);
        if (peer->facts.state <= PEER_DOWN && !is_slow)
            wanted[peer - cluster->peers] = peer->wanted = peer->begun + 1;
    }
    pthread_cond_broadcast(&cluster->changed);
    FOR_EACH_PEER (peer, cluster)
        while (peer->ended < wanted[peer - cluster->peers] && peer->facts.state != PEER_SELF &&
               cluster_wait(cluster, now + PROMPT_SECONDS)) {
        }
    pthread_mutex_unlock(&cluster->lock);
}

static gradd_code start_peers(struct cluster *cluster, gradd_error *error) {
    const struct peer_list *list = &cluster->config->cluster.peers;
    if (!(cluster->peers = calloc(list->count + 1, sizeof *cluster->peers)))
        return FAIL_NO_MEMORY(error);
    cluster->peer_count = list->count;
    const struct levels *levels = cluster->levels;
    for (const struct disk *disk = levels->disks; disk < levels->disks + levels->disk_count; disk++)
        if (disk_is_peer(disk))
            cluster->peers[disk->peer].wants_bandwidth = disk->pool.level.bandwidth_mb_per_s == 0;
    for (uint32_t i = 0; i < list->count; i++) {
        cluster->peers[i].cluster = cluster;
        cluster->peers[i].address = list->all[i];
    }
    FOR_EACH_PEER (peer, cluster)
        TRY(peer_start(peer, error));
    return GRADD_OK;
}

gradd_code cluster_start(uv_loop_t *loop, struct levels *levels, const struct node_config *config,
                         struct cluster **out, gradd_error *error) {
    const struct cluster_config *own = &config->cluster;
    if (!*own->listen && !own->peers.count)
        return GRADD_OK;
    if (own->pool_size_mb * MIB > host_capacity(levels))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "memory.cross_node_pooling.pool_size_mb is more than the host's pool of %s; "
                    "lower it",
                    text_bytes(host_capacity(levels)).text);
    struct cluster *cluster = *out = malloc(sizeof *cluster);
    if (!cluster)
        return FAIL_NO_MEMORY(error);
    *cluster = (struct cluster){.config = config,
                                .levels = levels,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER};
    arc4random_buf(&cluster->instance, sizeof cluster->instance);
    const bool anywhere =
        strncmp(own->listen, "0.0.0.0:", 8) == 0 || strncmp(own->listen, "[::]:", 5) == 0;
    if (*own->listen && !anywhere)
        memcpy(cluster->node, own->listen, sizeof cluster->node);
    else
        gethostname(cluster->node, sizeof cluster->node - 1);
    TRY(tls_load(&cluster->tls, own, error));
    uv_async_init(loop, &cluster->news, on_news);
    lender_open(&cluster->lender, loop, levels, config);
    desk_open(&cluster->desk, loop);
    if (*own->listen) {
        TRY(service_start(own->listen, &cluster->tls, &cluster->lender, &cluster->desk,
                          cluster->instance, &cluster->service, error));
        log_event("peers reach it at %s, and may borrow %s", own->listen,
                  text_bytes(own->pool_size_mb * MIB).text);
    }
    return start_peers(cluster, error);
}

static void stop_threads(uv_work_t *work) {
    struct cluster *cluster = CONTAINER_OF(work, struct cluster, stop);
    pthread_mutex_lock(&cluster->lock);
    cluster->stopping = true;
    pthread_cond_broadcast(&cluster->changed);
    while (cluster->lanes)
        pthread_cond_wait(&cluster->changed, &cluster->lock);
    pthread_mutex_unlock(&cluster->lock);
    FOR_EACH_PEER (peer, cluster)
        peer_stop(peer);
    if (cluster->service)
        service_stop(cluster->service);
    lender_end_all(&cluster->lender);
}

static void free_cluster(uv_handle_t *news) {
    struct cluster *cluster = CONTAINER_OF(news, struct cluster, news);
    tls_free(&cluster->tls);
    free(cluster->peers);
    free(cluster);
}

static void on_desk_closed(uv_handle_t *wake) {
    struct cluster *cluster = CONTAINER_OF(wake, struct cluster, desk.wake);
    uv_close((uv_handle_t *)&cluster->news, free_cluster);
}

static void on_ledger_closed(uv_handle_t *wake) {
    struct cluster *cluster = CONTAINER_OF(wake, struct cluster, lender.ledger.wake);
    uv_close((uv_handle_t *)&cluster->desk.wake, on_desk_closed);
}

static void on_threads_stopped(uv_work_t *work, int status) {
    (void)status;
    struct cluster *cluster = CONTAINER_OF(work, struct cluster, stop);
    uv_close((uv_handle_t *)&cluster->lender.ledger.wake, on_ledger_closed);
}

void cluster_stop(struct cluster *cluster) {
    uv_queue_work(cluster->news.loop, &cluster->stop, stop_threads, on_threads_stopped);
}
