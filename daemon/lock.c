#include "daemon/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/util.h"

static gradd_code cannot_lock(const char *path, gradd_error *error) {
    return FAIL(error, GRADD_PERMISSION_DENIED,
                "cannot write %s: %m; choose a directory that exists and that you can write", path);
}

gradd_code lock_take(const char *path, int *fd, gradd_error *error) {
    for (;;) {
        AUTO_CLOSE int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (file < 0)
            return cannot_lock(path, error);
        if (flock(file, LOCK_EX | LOCK_NB) != 0) {
            if (errno != EWOULDBLOCK)
                return cannot_lock(path, error);
            return FAIL(error, GRADD_ALREADY_EXISTS,
                        "a running daemon holds %s; give each daemon a directory of its own", path);
        }
        struct stat info;
        if (fstat(file, &info) == 0 && info.st_nlink == 0)
            continue; /* its last owner removed it after it was opened here */
        if (ftruncate(file, 0) != 0 || dprintf(file, "%d\n", getpid()) < 0)
            return cannot_lock(path, error);
        *fd = take_fd(&file);
        return GRADD_OK;
    }
}

void lock_release(const char *path, int fd) {
    unlink(path);
    close(fd);
}
