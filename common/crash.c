#include "common/crash.h"

#ifdef GRADD_CRASH_POINTS
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "common/util.h"

enum { ORDER_SIZE = 64 };

/* Opens the file that the variable names. Returns what follows `name` there, or else null. */
static char *read_order(const char *variable, int flags, const char *name, int *fd,
                        char text[ORDER_SIZE]) {
    const char *path = getenv(variable);
    const size_t length = strlen(name);
    *fd = path ? open(path, flags | O_CLOEXEC) : -1;
    if (*fd < 0 || read(*fd, text, ORDER_SIZE - 1) <= 0 || strncmp(text, name, length) != 0 ||
        text[length] != ' ')
        return NULL;
    return text + length;
}

void crash_point(const char *name) {
    static atomic_ulong passes;
    AUTO_CLOSE int fd = -1;
    char text[ORDER_SIZE] = "";
    const char *rest = read_order("GRADD_CRASH_FILE", O_RDONLY, name, &fd, text);
    const char *path = getenv("GRADD_CRASH_FILE");
    if (rest && path && passes++ >= strtoul(rest, NULL, 10) && unlink(path) == 0)
        kill(getpid(), SIGKILL);
}

static bool is_due(const char *name) {
    AUTO_CLOSE int fd = -1;
    char text[ORDER_SIZE] = "";
    char *rest = read_order("GRADD_FAULT_FILE", O_RDWR | O_APPEND, name, &fd, text);
    if (!rest || write(fd, ".", 1) != 1)
        return false;
    const long pass = lseek(fd, 0, SEEK_CUR) - ORDER_SIZE - 1;
    const long first = strtol(rest, &rest, 10);
    return pass >= first && pass - first < strtol(rest, NULL, 10);
}

bool fault_point(const char *name, int cause) {
    const int before = errno;
    const bool due = is_due(name);
    errno = due ? cause : before;
    return due;
}
#endif
