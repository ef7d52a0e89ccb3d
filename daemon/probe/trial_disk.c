/* Pages to a disk level and back, through the pager's own queue. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/fields.h"
#include "daemon/memory/disk.h"
#include "daemon/probe/activity.h"
#include "daemon/probe/prober.h"
#include "daemon/runner/paging/io.h"

enum { IN_FLIGHT = 16, MOST_PAGES = 512, SHARE_OF_ROOM = 4 };
#define SECONDS 0.15 /* of each pass */

struct lane {
    struct transfer transfer;
    struct stream *stream;
    _Atomic bool busy;
};

struct stream {
    struct io io;
    sem_t idle;
    unsigned lane_count;
    struct lane lanes[IN_FLIGHT];
};

static void on_done(struct transfer *transfer) {
    struct lane *lane = CONTAINER_OF(transfer, struct lane, transfer);
    lane->busy = false;
    sem_post(&lane->stream->idle);
}

static void await_lane(struct stream *stream) {
    while (sem_wait(&stream->idle) != 0)
        continue;
}

/* Moves up to `pages` from the start of the file, and leaves there how many. Returns an errno. */
static int move_pages(struct stream *stream, bool writing, uint64_t *pages, double *speed) {
    sem_init(&stream->idle, 0, stream->lane_count);
    const double started = monotonic_seconds();
    uint64_t page = 0;
    int failure = 0;
    for (; page < *pages && !failure && (!page || monotonic_seconds() < started + SECONDS);
         page++) {
        await_lane(stream);
        struct lane *lane = stream->lanes;
        while (lane->busy)
            lane++;
        failure = lane->transfer.failure;
        lane->busy = true;
        lane->transfer.writing = writing;
        lane->transfer.offset = page * PAGE_BYTES;
        io_submit(&stream->io, &lane->transfer);
    }
    for (unsigned i = 0; i < stream->lane_count; i++)
        await_lane(stream);
    *speed = (double)(page * PAGE_BYTES) / (monotonic_seconds() - started);
    *pages = page;
    for (unsigned i = 0; i < stream->lane_count && !failure; i++)
        failure = stream->lanes[i].transfer.failure;
    return failure;
}

static gradd_code open_lanes(struct stream *stream, int fd, gradd_error *error) {
    enum { NOISE_BYTES = 64 << 10 }; /* some disks skip zeros */
    stream->lane_count = (unsigned)min_u64(IN_FLIGHT, prober_memory() / PAGE_BYTES);
    const size_t size = (size_t)stream->lane_count * PAGE_BYTES;
    char *frames = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (frames == MAP_FAILED)
        return FAIL_NO_MEMORY(error);
    arc4random_buf(frames, NOISE_BYTES);
    for (size_t at = NOISE_BYTES; at < size; at += NOISE_BYTES)
        memcpy(frames + at, frames, NOISE_BYTES);
    const bool direct = fcntl(fd, F_SETFL, O_DIRECT) == 0;
    for (size_t i = 0; i < stream->lane_count; i++) {
        stream->lanes[i].stream = stream;
        stream->lanes[i].transfer = (struct transfer){
            .fd = fd, .direct = direct, .data = frames + i * PAGE_BYTES, .done = on_done};
    }
    return GRADD_OK;
}

/* It has no name, so it goes when this process does. */
static gradd_code make_file(const json_t *request, int *fd, gradd_error *error) {
    static struct disk disk = {.pool.level.kind = LEVEL_DISK};
    struct level_config *level = &disk.pool.level;
    (void)snprintf(level->name, sizeof level->name, "%s", text_of(request, "level"));
    (void)snprintf(level->path, sizeof level->path, "%s", text_of(request, "path"));
    if ((disk.directory = open(level->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return FAIL(error, GRADD_UNAVAILABLE, "cannot open %.600s: %m", level->path);
    uint8_t id[JOB_ID_SIZE];
    arc4random_buf(id, sizeof id);
    const struct file_name name = disk_file_name(geteuid(), id, "state");
    TRY(disk_create(&disk, name, geteuid(), fd, error));
    disk_remove(&disk, name);
    return GRADD_OK;
}

gradd_code trial_disk(const json_t *request, json_t *out, gradd_error *error) {
    static struct stream stream;
    int fd;
    TRY(make_file(request, &fd, error));
    uint64_t room = (uint64_t)count_of(request, "room") / SHARE_OF_ROOM;
    struct statfs system = {0};
    if (fstatfs(fd, &system) == 0 && system.f_blocks)
        room = min_u64(room, system.f_bavail * (uint64_t)system.f_bsize / SHARE_OF_ROOM);
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        room = min_u64(room, prober_memory());
    uint64_t pages = min_u64(room / PAGE_BYTES, MOST_PAGES);
    if (!pages)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED, "it is too full for a trial");
    fallocate(fd, 0, 0, (off_t)(pages * PAGE_BYTES)); /* where that fails, so will a write */
    TRY(open_lanes(&stream, fd, error));
    TRY(io_start(&stream.io, json_is_true(json_object_get(request, "io_uring")), false, error));
    struct stat info;
    const struct activity before = activity_read(fstat(fd, &info) == 0 ? info.st_dev : 0);
    double moved = 0;
    /* A step rewrites its pages, which is faster than a block's first write: the second counts. */
    for (int pass = 0; pass < 3; pass++) {
        const bool writing = pass < 2;
        double speed;
        const int failure = move_pages(&stream, writing, &pages, &speed);
        if (failure)
            return FAIL(error, GRADD_UNAVAILABLE, "cannot %s it: %s", writing ? "write" : "read",
                        strerror(failure));
        json_object_set_new(out, writing ? "write_bytes_per_s" : "read_bytes_per_s",
                            json_real(speed));
        moved += (double)(pages * PAGE_BYTES);
    }
    json_object_set_new(out, "busy", json_boolean(activity_was_busy(before, moved)));
    return GRADD_OK;
}
