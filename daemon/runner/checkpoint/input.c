#include "daemon/runner/checkpoint/input.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/util.h"
#include "daemon/runner/checkpoint/copy.h"

int input_open_directory(const char *path) {
    return path_is_of_copy(path) ? copy_open(path) : open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int input_stat(int fd, struct stat *out) {
    if (!copy_has_fd(fd))
        return fstat(fd, out);
    copy_stat(fd, out);
    return 0;
}

gradd_code input_open(int directory, const char *path, const char *name, int *out,
                      gradd_error *error) {
    if (copy_has_fd(directory)) {
        *out = copy_open_file(name);
        return GRADD_OK;
    }
    AUTO_CLOSE int fd = openat(directory, name, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) != 0)
        return input_unreadable(path, name, error);
    if (!S_ISREG(info.st_mode))
        return input_damaged(path, name, "it is not a regular file", error);
    *out = take_fd(&fd);
    return GRADD_OK;
}

bool input_read(int fd, void *data, uint64_t size, uint64_t offset) {
    if (copy_has_fd(fd))
        return copy_read(fd, data, size, offset);
    for (uint64_t done = 0; done < size;) {
        const ssize_t count = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (count == 0)
            errno = ENODATA;
        if (count <= 0 && errno != EINTR)
            return false;
        done += count > 0 ? (uint64_t)count : 0;
    }
    return true;
}
