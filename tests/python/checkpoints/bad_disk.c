/* Preloaded into a daemon, to give it a bad disk. While the file $BAD_DISK exists, it holds the
 * name of a fault. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_fault(const char *name) {
    char text[32] = "";
    const char *path = getenv("BAD_DISK");
    const int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    const bool has = read(fd, text, sizeof text - 1) > 0 && strcmp(text, name) == 0;
    close(fd);
    return has;
}

static int fail(int cause) {
    errno = cause;
    return -1;
}

static bool is_file(int fd) {
    struct stat info;
    return fd > STDERR_FILENO && fstat(fd, &info) == 0 && S_ISREG(info.st_mode);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved */
ssize_t write(int fd, const void *data, size_t size) {
    if (is_file(fd)) {
        while (has_fault("stuck"))
            usleep(10000);
        if (has_fault("slow"))
            usleep(200000);
        if (has_fault("full") && lseek(fd, 0, SEEK_CUR) > 0)
            return fail(ENOSPC);
        if (has_fault("not direct") && fcntl(fd, F_GETFL) & O_DIRECT)
            return fail(EINVAL);
    }
    return syscall(SYS_write, fd, data, size);
}

/* A real one can take long enough on a busy machine to pass for a fault. */
int fsync(int fd) {
    (void)fd;
    return has_fault("sync") ? fail(EIO) : 0;
}

/* Spoils what is read into a buffer of the test's one tensor of this size. */
ssize_t pread64(int fd, void *data, size_t size, off64_t offset) {
    const ssize_t count = syscall(SYS_pread64, fd, data, size, offset);
    if (count == sizeof(float[5][7]) && has_fault("flipped"))
        *(char *)data ^= 1;
    return count;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
