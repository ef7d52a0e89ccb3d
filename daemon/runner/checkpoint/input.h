/* Reading a checkpoint's files, which may be anything at all. `path` is the checkpoint's, and
 * `name` the file's. Any thread. */
#pragma once

#include <errno.h>
#include <sys/stat.h>

#include "common/error.h"

/* These two are open() and fstat(). A checkpoint may also be a peer's copy, which only the main
 * thread may read, and whose fds are below -1. */
int input_open_directory(const char *path);
int input_stat(int fd, struct stat *out);

/* Only a regular file, and without waiting for the other end of a pipe. */
gradd_code input_open(int directory, const char *path, const char *name, int *out,
                      gradd_error *error);

/* All of it. A failure sets errno, to ENODATA if the file is too short. */
bool input_read(int fd, void *data, uint64_t size, uint64_t offset);

/* These two end without a next step, which depends on the caller. The first reports errno. */
static inline gradd_code input_unreadable(const char *path, const char *name, gradd_error *error) {
    const gradd_code code = errno == EACCES ? GRADD_PERMISSION_DENIED : GRADD_INVALID_ARGUMENT;
    return FAIL(error, code, "cannot read %.600s/%s: %m", path, name);
}

static inline gradd_code input_damaged(const char *path, const char *name, const char *how,
                                       gradd_error *error) {
    return FAIL(error, GRADD_INVALID_ARGUMENT, "%.600s/%s is damaged: %s", path, name, how);
}
