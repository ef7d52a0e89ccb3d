/* Pinned host memory. */
#include <sys/mman.h>

#include "tests/sim/parts.h"

struct pin {
    struct range range;
    CUcontext context;
    struct pin *next;
};

static struct pin *pins;

static struct pin **find(struct range range) {
    struct pin **link = &pins;
    while (*link && !ranges_overlap((*link)->range, range))
        link = &(*link)->next;
    return link;
}

static struct range pages_of(struct range range) {
    const uint64_t page = getpagesize();
    const uint64_t start = range.start / page * page;
    return (struct range){start, round_up(range_end(range), page) - start};
}

/* Pinning makes every page present, so each must be mapped and writable. Before Linux 5.14, only
 * the mapping can be checked. */
static bool populate(struct range pages) {
    void *start = as_pointer(pages.start);
    if (madvise(start, 0, MADV_POPULATE_WRITE) != 0)
        return msync(start, pages.size, MS_ASYNC) == 0;
    return madvise(start, pages.size, MADV_POPULATE_WRITE) == 0;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    const struct range range = {(uintptr_t)p, bytesize};
    REQUIRE(p && bytesize && !is_device_range(range), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!(Flags & ~CU_MEMHOSTREGISTER_PORTABLE), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(!*find(pages_of(range)), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    REQUIRE(populate(pages_of(range)), CUDA_ERROR_INVALID_VALUE);
    struct pin *pin = allocate(sizeof *pin);
    *pin = (struct pin){range, context_current(), pins};
    pins = pin;
    counters.pinned_bytes += bytesize;
    return CUDA_SUCCESS;
}

static void unpin(struct pin **link) {
    struct pin *pin = *link;
    if (queue_uses(pin->range))
        die("host memory was unpinned that a queued copy will use");
    counters.pinned_bytes -= pin->range.size;
    *link = pin->next;
    free(pin);
}

CUresult cuMemHostUnregister(void *p) {
    ENTER(NEEDS_CONTEXT);
    struct pin **link = find((struct range){(uintptr_t)p, 1});
    REQUIRE(*link, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    REQUIRE((*link)->range.start == (uintptr_t)p, CUDA_ERROR_INVALID_VALUE);
    unpin(link);
    return CUDA_SUCCESS;
}

CUresult pins_classify(struct range range, bool *pinned) {
    const struct pin *pin = *find(range);
    *pinned = pin != NULL;
    return !pin || range_holds(pin->range, range) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void pins_drop(CUcontext context) {
    for (struct pin **link = &pins; *link;)
        if ((*link)->context == context)
            unpin(link);
        else
            link = &(*link)->next;
}
