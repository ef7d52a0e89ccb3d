/* A disk level: a directory that holds jobs' files, and that daemons may share.
 *
 * Invariant: a job's file is locked through its open file description, which gradd, the trainer and
 * systemd share. So it is unlocked exactly when nobody is left who could bring its job back, and
 * only then does a sweep remove it. Whatever touches the disk may wait, and is not for the loop's
 * thread once that serves.
 *
 * A peer level passes for a disk too. It has no directory, and a job's file for it is shared memory
 * with the peer's address in its name (runner/paging/remote.c). */
#pragma once

#include "common/job_memory.h"
#include "daemon/memory/pool.h"

struct disk {
    struct pool pool; /* its level's path is absolute, and has no link in it */
    int directory;
    uint32_t peer;             /* of a peer level: its place in the node's `peers` */
    _Atomic uint32_t creating; /* threads that are in disk_create() */
    _Atomic double answered;   /* when one of them last left it, or the first came */
};

static inline bool disk_is_peer(const struct disk *disk) {
    return disk->pool.level.kind == LEVEL_PEER;
}

/* Makes the directory if need be, and measures what the level leaves out. */
gradd_code disk_open(struct disk *disk, const struct node_config *config, uint32_t number,
                     gradd_error *error);

struct file_name {
    char text[80];
};

/* `part` is "state", "weights" or "gradients". */
struct file_name disk_file_name(uid_t owner, const uint8_t id[JOB_ID_SIZE], const char *part);

/* Refuses at once if an earlier call is stuck, so that a disk that hangs holds up few jobs. */
gradd_code disk_create(struct disk *disk, struct file_name name, uid_t owner, int *out,
                       gradd_error *error);
void disk_remove(const struct disk *disk, struct file_name name);

/* Whether `fd` is that file. It asks no file system, so it never waits. */
bool disk_has(const struct disk *disk, struct file_name name, int fd);

struct swept {
    uint64_t files, bytes;
    uint64_t kept_bytes; /* of living jobs */
};

/* Removes the jobs' files that nobody holds, and adds them to `swept`. */
void disk_sweep(const struct disk *disk, struct swept *swept);
void swept_log(struct swept swept);
