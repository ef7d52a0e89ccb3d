#include "daemon/runner/checkpoint/output.h"

#include <errno.h>
#include <fcntl.h>

enum { SECTOR = 4096 };
#define MOST_DIRTY_BYTES (32 * MIB)

static void set_direct(struct output *output, bool direct) {
    output->direct = fcntl(output->fd, F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
}

bool output_create(struct output *out, int directory, const char *name, uint64_t size,
                   struct copy *copy) {
    *out = (struct output){.fd = -1, .hash = XXH3_createState(), .copy = copy};
    if (!out->hash)
        return false;
    XXH3_64bits_reset(out->hash);
    if (directory < 0)
        return true;
    out->fd = openat(directory, name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (out->fd < 0)
        return false;
    set_direct(out, true);
    return fallocate(out->fd, 0, 0, (off_t)size) == 0 ||
           (errno != ENOSPC && errno != EDQUOT && errno != EFBIG);
}

/* Otherwise the last fsync() has all of the work, and looks like a stuck disk. An error that this
 * reports is not reported again. */
static bool flush_some(struct output *output) {
    const uint64_t dirty = output->size - output->flushed;
    if (dirty < MOST_DIRTY_BYTES)
        return true;
    output->flushed = output->size;
    return output->direct || fdatasync(output->fd) == 0;
}

bool output_write(struct output *output, const char *data, uint64_t size) {
    XXH3_64bits_update(output->hash, data, size);
    if (output->copy)
        copy_append(output->copy, data, size);
    if (output->fd < 0) {
        output->size += size;
        return true;
    }
    while (size) {
        if (output->direct && (size < SECTOR || (uintptr_t)data % SECTOR))
            set_direct(output, false);
        const ssize_t count =
            write(output->fd, data, output->direct ? size / SECTOR * SECTOR : size);
        if (count >= 0) {
            data += count;
            size -= (uint64_t)count;
            output->size += (uint64_t)count;
        } else if (errno == EINVAL && output->direct) {
            set_direct(output, false); /* the file system took the flag, but wants more */
        } else if (errno != EINTR) {
            return false;
        }
    }
    return flush_some(output);
}

bool output_finish(struct output *output, struct digest *out) {
    *out = (struct digest){output->size, XXH3_64bits_digest(output->hash)};
    if (output->copy)
        copy_end_file(output->copy);
    return output->fd < 0 || fsync(output->fd) == 0;
}

void output_close(struct output *output) {
    cleanup_close(&output->fd);
    XXH3_freeState(output->hash);
}
