#include "common/regions.h"

#include <sys/mman.h>

#include "common/text.h"

static gradd_code cannot_map(struct span span, gradd_error *error) {
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "cannot map %s of the job's memory: %m; see `ulimit -v` and vm.max_map_count",
                text_bytes(span.size).text);
}

gradd_code region_map(int fd, struct span span, void **out, gradd_error *error) {
    const size_t size = round_up(span.size, (uint64_t)sysconf(_SC_PAGESIZE));
    char *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return cannot_map(span, error);
    const size_t lead = -(uintptr_t)room % HUGE_PAGE;
    if (mmap(room + lead, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
             (off_t)span.offset) == MAP_FAILED) {
        const gradd_code code = cannot_map(span, error);
        munmap(room, size + HUGE_PAGE);
        return code;
    }
    if (lead)
        munmap(room, lead);
    munmap(room + lead + size, HUGE_PAGE - lead);
    *out = room + lead;
    return GRADD_OK;
}
