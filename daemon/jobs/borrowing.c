#include <string.h>
#include <xxhash.h>

#include "daemon/cluster/relay.h"
#include "daemon/jobs/job.h"

uint32_t jobs_peer_count(const struct jobs *jobs) { return jobs->config->cluster.peers.count; }

gradd_code borrowing_check_config(const struct jobs *jobs, const struct job_config *config,
                                  bool named, gradd_error *error) {
    if (!config->checkpoint_interval || *config->checkpoint_dir)
        return GRADD_OK;
    if (!jobs_peer_count(jobs))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "fault_tolerance.checkpoint_interval needs a checkpoint_dir, or a daemon with "
                    "peers; give one");
    if (!named)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "only a named job can resume from a peer's copy of its checkpoint; give it a "
                    "name with job=");
    return GRADD_OK;
}

/* A new name or a new directory is a new run, as it is on disk. */
static struct borrower borrower_of(const struct job *job) {
    const char *directory = job->config.checkpoint_dir;
    struct borrower borrower = {
        job->first_owner.uid,
        .series = XXH3_64bits_withSeed(job->name, strlen(job->name),
                                       XXH3_64bits(directory, strlen(directory)))};
    memcpy(borrower.id, job->id, JOB_ID_SIZE);
    return borrower;
}

static bool has_peer_level(const struct jobs *jobs) {
    return jobs->levels.disk_count > jobs->levels.local_disk_count;
}

void borrowing_prepare(const struct job *job) {
    if (has_peer_level(job->jobs))
        cluster_refresh(job->jobs->cluster);
}

gradd_code borrowing_open_lanes(struct job *job, int lanes[RELAY_LANES], gradd_error *error) {
    for (size_t i = 0; i < RELAY_LANES; i++)
        lanes[i] = -1;
    const struct borrower borrower = borrower_of(job);
    for (size_t i = 0; i < RELAY_LANES && jobs_peer_count(job->jobs); i++)
        TRY(relay_open(job->jobs->cluster, &borrower, &lanes[i], error));
    return GRADD_OK;
}

void borrowing_enter(struct job *job) {
    struct cluster_member *member = &job->borrowing.member;
    if (!jobs_peer_count(job->jobs) || member->link)
        return;
    member->job = borrower_of(job);
    cluster_enter(job->jobs->cluster, member);
    cluster_update_levels(job->jobs->cluster);
}

void borrowing_leave(struct job *job) {
    if (jobs_peer_count(job->jobs))
        cluster_leave(job->jobs->cluster, &job->borrowing.member);
}

void borrowing_note_trainer(const struct job *job) {
    if (jobs_peer_count(job->jobs) && job->named && job->config.checkpoint_interval)
        cluster_notify(job->jobs->cluster, (struct notice){borrower_of(job), .arrived = true});
}

void borrowing_note_name(struct job *job) {
    if (jobs_peer_count(job->jobs))
        cluster_rename(job->jobs->cluster, &job->borrowing.member, borrower_of(job).series);
}

void borrowing_note_close(struct job *job) {
    /* A script also closes a job that has failed, and one that it could not resume from the copy.
     */
    job->borrowing.forgets_copies =
        job->fate.code == GRADD_OK && job->config.checkpoint_interval &&
        (job->total_step_seconds > 0 || job->control->checkpoints.started);
}

void borrowing_note_removal(struct job *job) {
    if (!jobs_peer_count(job->jobs) || !job->config.checkpoint_interval)
        return;
    if (job->fate.code == GRADD_OK)
        job->borrowing.forgets_copies = true;
    else /* it has been released, or is about to be */
        cluster_notify(job->jobs->cluster,
                       (struct notice){borrower_of(job), .forget_copies = true});
}

void borrowing_release(const struct job *job) {
    struct jobs *jobs = job->jobs;
    if (!job->condemned || !jobs_peer_count(jobs) ||
        !(has_peer_level(jobs) || job->config.checkpoint_interval))
        return;
    cluster_notify(jobs->cluster, (struct notice){borrower_of(job),
                                                  .forget_copies = job->borrowing.forgets_copies});
    cluster_refresh(jobs->cluster);
}
