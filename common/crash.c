#include "common/crash.h"

#ifdef GRADD_CRASH_POINTS
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "common/util.h"

void crash_point(const char *name) {
    static atomic_ulong passes;
    const char *path = getenv("GRADD_CRASH_FILE");
    AUTO_CLOSE const int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    char text[128] = "";
    const size_t length = strlen(name);
    if (fd < 0 || read(fd, text, sizeof text - 1) <= 0 || strncmp(text, name, length) != 0 ||
        text[length] != ' ')
        return;
    if (passes++ >= strtoul(text + length, NULL, 10) && unlink(path) == 0)
        kill(getpid(), SIGKILL);
}
#endif
