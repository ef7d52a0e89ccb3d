/* Points at which a test can have a process killed. Only a build with -Dcrash_points=true has them.
 *
 * $GRADD_CRASH_FILE names a file. While that holds "POINT N", the process that passes the point for
 * the N+1st time removes the file and dies by SIGKILL. Any thread. */
#pragma once

#ifdef GRADD_CRASH_POINTS
void crash_point(const char *name);
#else
static inline void crash_point(const char *name) { (void)name; }
#endif
