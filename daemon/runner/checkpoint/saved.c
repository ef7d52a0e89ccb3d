#include "daemon/runner/checkpoint/saved.h"

#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "common/crash.h"
#include "daemon/runner/checkpoint/input.h"
#include "daemon/runner/paging/pager.h"

/* Small enough to be in the cache still when it is hashed. */
#define READ_SIZE (256 * KIB)
#define MOST_HEADER_BYTES (1024 * MIB)
/* A file's times are coarse: one that is younger than this can change without their changing. */
#define SETTLING_SECONDS 0.05

gradd_code saved_open(struct saved *out, struct device *device, const char *path,
                      gradd_error *error) {
    *out = (struct saved){device, path, .files = {-1, -1}};
    atomic_fetch_add(&device->memory->control->heartbeat, 1);
    out->directory = input_open_directory(path);
    if (out->directory == -1)
        return input_unreadable(path, MANIFEST_FILE, error);
    return manifest_read(out->directory, path, &out->manifest, error);
}

void saved_close(struct saved *saved) {
    manifest_free(&saved->manifest);
    cleanup_close(&saved->directory);
    for (enum data_file file = 0; file < DATA_FILES; file++)
        cleanup_close(&saved->files[file]);
}

struct stream {
    const struct device *device;
    int fd;
    uint64_t offset;
    XXH3_state_t *hash;
};

static void close_stream(struct stream *stream) { XXH3_freeState(stream->hash); }

/* With a null address, the bytes are only hashed. */
static bool read_next(struct stream *stream, uint64_t size, char *address, bool on_gpu) {
    static char scratch[READ_SIZE];
    const struct device *device = stream->device;
    struct pager *pager = device->memory->pager;
    for (uint64_t done = 0; done < size; done += READ_SIZE) {
        const uint64_t count = min_u64(size - done, READ_SIZE);
        const bool direct = address && !on_gpu && !pager_has_pages(pager);
        char *data = direct ? address + done : scratch;
        if (!input_read(stream->fd, data, count, stream->offset + done))
            return false;
        XXH3_64bits_update(stream->hash, data, count);
        if (on_gpu) {
            gpu_upload(device->gpu, device->stream, address + done, data, count);
            gpu_stream_finish(device->gpu, device->stream);
        } else if (address && !direct) {
            pager_write(pager, address + done, data, count);
        }
        atomic_fetch_add(&device->memory->control->heartbeat, 1);
    }
    stream->offset += size;
    return true;
}

gradd_code saved_stream(const struct saved *saved, enum data_file file, struct targets targets,
                        gradd_error *error) {
    const char *name = data_file_name(file);
    const struct digest expected = saved->manifest.files[file];
    __attribute__((cleanup(close_stream))) struct stream stream = {
        saved->device, saved->files[file], 0, XXH3_createState()};
    if (!stream.hash)
        return FAIL_NO_MEMORY(error);
    XXH3_64bits_reset(stream.hash);
    posix_fadvise(stream.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    for (size_t i = 0; i < targets.count; i++) {
        const struct target *target = &targets.all[i];
        if (!read_next(&stream, target->span.offset - stream.offset, NULL, false) ||
            !read_next(&stream, target->span.size, target->address, target->on_gpu))
            return input_unreadable(saved->path, name, error);
        crash_point(file == WEIGHTS_FILE ? "loading-weights" : "loading-state");
    }
    if (!read_next(&stream, expected.size - stream.offset, NULL, false))
        return input_unreadable(saved->path, name, error);
    if (XXH3_64bits_digest(stream.hash) != expected.checksum)
        return input_damaged(saved->path, name, "its checksum does not match", error);
    return GRADD_OK;
}

/* What shows that a file is still the one that had a digest. */
struct identity {
    uint64_t device, inode;
    struct timespec changed;
    struct digest digest;
};

static gradd_code open_data_file(struct saved *saved, enum data_file file, struct identity *out,
                                 gradd_error *error) {
    const char *name = data_file_name(file);
    TRY(input_open(saved->directory, saved->path, name, &saved->files[file], error));
    struct stat info;
    if (input_stat(saved->files[file], &info) != 0)
        return input_unreadable(saved->path, name, error);
    *out = (struct identity){info.st_dev, info.st_ino, info.st_ctim, saved->manifest.files[file]};
    if ((uint64_t)info.st_size == out->digest.size)
        return GRADD_OK;
    char how[80];
    (void)snprintf(how, sizeof how, "it has %" PRIu64 " bytes, not %" PRIu64,
                   (uint64_t)info.st_size, out->digest.size);
    return input_damaged(saved->path, name, how, error);
}

static bool has_settled(const struct identity *identity) {
    const struct timespec changed = identity->changed;
    return calendar_seconds() - (double)changed.tv_sec - (double)changed.tv_nsec * 1e-9 >
           SETTLING_SECONDS;
}

static gradd_code verify(const struct saved *saved, enum data_file file,
                         const struct identity *found, bool remember, gradd_error *error) {
    static struct identity verified[DATA_FILES + MAX_RANKS]; /* as many as one load can need */
    static size_t oldest;
    for (struct identity *each = verified; each < verified + COUNT_OF(verified); each++) {
        if (memcmp(found, each, sizeof *each) != 0)
            continue;
        if (remember)
            return GRADD_OK;
        *each = (struct identity){0};
    }
    const bool settled = has_settled(found);
    TRY(saved_stream(saved, file, (struct targets){0}, error));
    if (settled)
        verified[oldest++ % COUNT_OF(verified)] = *found;
    return GRADD_OK;
}

gradd_code saved_verify(struct saved *saved, bool remember, gradd_error *error) {
    struct identity found[DATA_FILES];
    for (enum data_file file = 0; file < DATA_FILES; file++)
        TRY(open_data_file(saved, file, &found[file], error));
    for (enum data_file file = 0; file < DATA_FILES; file++)
        TRY(verify(saved, file, &found[file], remember, error));
    return GRADD_OK;
}

gradd_code saved_verify_file(struct saved *saved, enum data_file file, bool remember,
                             gradd_error *error) {
    struct identity found;
    TRY(open_data_file(saved, file, &found, error));
    return verify(saved, file, &found, remember, error);
}

gradd_code saved_header(const struct saved *saved, enum data_file file, json_t **out,
                        uint64_t *start, gradd_error *error) {
    const char *name = data_file_name(file);
    uint64_t size;
    if (!input_read(saved->files[file], &size, sizeof size, 0))
        return input_unreadable(saved->path, name, error);
    size = le64toh(size);
    *start = sizeof size + size;
    if (size > MOST_HEADER_BYTES || *start > saved->manifest.files[file].size)
        return input_damaged(saved->path, name, "its header is too long", error);
    AUTO_FREE char *text = malloc(size + 1);
    if (!text)
        return FAIL_NO_MEMORY(error);
    if (!input_read(saved->files[file], text, size, sizeof size))
        return input_unreadable(saved->path, name, error);
    if (!(*out = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL)))
        return input_damaged(saved->path, name, "its header is not JSON", error);
    return GRADD_OK;
}
