#include "daemon/memory/pool.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <uv.h>

#include "common/text.h"
#include "common/util.h"

/* The rest of the first line that starts with `prefix`. */
static bool find_line(const char *path, const char *prefix, char out[PATH_MAX]) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = false;
    char line[PATH_MAX];
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, prefix, strlen(prefix)) == 0;
    (void)fclose(file);
    if (found) {
        const char *rest = line + strlen(prefix);
        (void)snprintf(out, PATH_MAX, "%.*s", (int)strcspn(rest, "\n"), rest);
    }
    return found;
}

uint64_t cgroup_memory_limit(const char *membership, const char *mount) {
    uint64_t limit = UINT64_MAX;
    char group[PATH_MAX];
    if (!find_line(membership, "0::", group))
        return limit;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        char path[2 * PATH_MAX];
        char value[PATH_MAX];
        (void)snprintf(path, sizeof path, "%s%s/memory.max", mount, group);
        if (find_line(path, "", value) && *value >= '0' && *value <= '9')
            limit = min_u64(limit, strtoull(value, NULL, 10));
    }
    return limit;
}

static uint64_t usable_memory(void) {
    const uint64_t cgroup_v1 = uv_get_constrained_memory();
    const uint64_t cgroup_v2 = cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup");
    return min_u64(uv_get_total_memory(), min_u64(cgroup_v1 ? cgroup_v1 : UINT64_MAX, cgroup_v2));
}

void pool_init(struct pool *pool, const struct level_config *config) {
    *pool = (struct pool){.capacity = config->capacity_mb * MIB};
    memcpy(pool->name, config->name, sizeof pool->name);
    if (!pool->capacity)
        pool->capacity = usable_memory() / 10 * 9;
}

gradd_code pool_charge(struct pool *pool, uint64_t bytes, gradd_error *error) {
    if (bytes > pool->capacity - pool->used)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the pool \"%s\" is full: the job needs %s more, and %s of %s is free; remove "
                    "a job (see `gradctl jobs`) or raise the level's capacity_mb",
                    pool->name, text_bytes(bytes).text,
                    text_bytes(pool->capacity - pool->used).text, text_bytes(pool->capacity).text);
    pool->used += bytes;
    return GRADD_OK;
}

void pool_refund(struct pool *pool, uint64_t bytes) { pool->used -= bytes; }

gradd_code pool_create_file(const char *name, uint64_t size, int *out, gradd_error *error) {
    AUTO_CLOSE int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0)
        return FAIL(
            error, GRADD_RESOURCE_EXHAUSTED,
            "cannot create shared memory: %m; see the daemon's `ulimit -n` and `ulimit -f`");
    *out = take_fd(&fd);
    return GRADD_OK;
}
