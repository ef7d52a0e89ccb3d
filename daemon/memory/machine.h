/* How much RAM this process can count on. Any thread. */
#pragma once

#include <stdint.h>

struct ram {
    uint64_t limit;
    uint64_t available; /* free, or a cache that the kernel would give up */
};

/* The least that the machine and the daemon's cgroups allow. */
struct ram machine_ram(void);

/* The same for the cgroup (v1 or v2) named in the file `membership`, and its ancestors under
 * `mount`; UINT64_MAX where there is no limit. */
struct ram cgroup_ram(const char *membership, const char *mount);
