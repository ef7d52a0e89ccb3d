/* Points at which a test can have a process killed, or a call fail. Only a build with
 * -Dcrash_points=true has them.
 *
 * $GRADD_CRASH_FILE names a file. While that holds "POINT N", the process that passes the point for
 * the N+1st time removes the file and dies by SIGKILL. Any thread. */
#pragma once

#include <stdbool.h>

#ifdef GRADD_CRASH_POINTS
void crash_point(const char *name);
#else
static inline void crash_point(const char *name) { (void)name; }
#endif

/* Whether a test wants this call to fail, in which case errno is `cause`.
 *
 * $GRADD_FAULT_FILE names a file. While that starts with "POINT N COUNT", padded to 64 bytes, each
 * pass of the point adds a byte to it, and COUNT passes fail after the first N. */
#ifdef GRADD_CRASH_POINTS
bool fault_point(const char *name, int cause);
#else
static inline bool fault_point(const char *name, int cause) {
    (void)name;
    (void)cause;
    return false;
}
#endif
