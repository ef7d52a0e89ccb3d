#include "daemon/runner/memory.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/channel.h"

#ifndef MADV_COLLAPSE /* Linux 6.1; older kernels refuse it, which is harmless */
#define MADV_COLLAPSE 25
#endif

gradd_code memory_open(struct memory *memory, gradd_error *error) {
    void *control;
    TRY(region_map(RUNNER_CONTROL_FD, (struct span){0, sizeof *memory->control}, &control, error));
    memory->control = control;
    const struct job_description *description = &memory->control->description;
    if (description->magic != JOB_MEMORY_MAGIC || description->version != JOB_MEMORY_VERSION ||
        !(memory->rule = rule_find(description->rule)))
        return FAIL(error, GRADD_INTERNAL,
                    "the job's memory is not in this runner's format; restart gradd");
    return GRADD_OK;
}

/* The runner grows the files, because a client can keep a file's lock busy and gradd must not wait.
 */
static gradd_code grow_and_map(enum region region, struct span span, void **out,
                               gradd_error *error) {
    const int fd = RUNNER_REGION_FD + (int)region;
    const off_t end = (off_t)(span.offset + span.size);
    struct stat info;
    if (fstat(fd, &info) != 0 || (info.st_size < end && ftruncate(fd, end) != 0))
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "cannot grow the job's memory: %m; see the daemon's `ulimit -f`");
    return region_map(fd, span, out, error);
}

/* Bytes [begin, end) of a mapping. */
struct touch {
    char *base;
    uint64_t begin, end;
    atomic_bool failed;
};

static void touch_huge_pages(void *context, uint64_t first, uint64_t last) {
    struct touch *touch = context;
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (uint64_t i = first; i < last; i++) {
        const uint64_t aligned = (touch->begin / HUGE_PAGE + i) * HUGE_PAGE;
        const uint64_t begin = i ? aligned : touch->begin / page * page;
        const uint64_t size = min_u64(aligned + HUGE_PAGE, touch->end) - begin;
        /* Shared memory seldom gets huge pages unasked. Collapsing needs one small page to start
         * from, and is cheapest before the others exist. */
        if (size == HUGE_PAGE && madvise(touch->base + begin, page, MADV_POPULATE_WRITE) == 0)
            madvise(touch->base + begin, size, MADV_COLLAPSE);
        if (madvise(touch->base + begin, size, MADV_POPULATE_WRITE) != 0 && errno != EINVAL)
            touch->failed = true; /* EINVAL: before Linux 5.14, where pages come on first use */
    }
}

/* Touches one kind of buffer, a run of neighbouring tensors at a time. */
static bool touch_buffers(struct memory *memory, uint32_t index, enum buffer buffer,
                          struct workers *workers) {
    const struct extent *extent = &memory->control->extents[index];
    const struct tensor_record *tensors = memory->control->tensors + extent->first_tensor;
    struct touch touch = {.base = memory->extents[index][buffer_region(buffer)]};
    for (uint32_t i = 0; i < extent->tensor_count && !touch.failed; i++) {
        if (!buffer_in(tensors[i].in_use, buffer))
            continue;
        touch.begin = tensors[i].offset[buffer];
        while (i + 1 < extent->tensor_count && buffer_in(tensors[i + 1].in_use, buffer))
            i++;
        touch.end = tensors[i].offset[buffer] + buffer_size(&tensors[i], buffer);
        workers_run(workers, divide_up(touch.end, HUGE_PAGE) - touch.begin / HUGE_PAGE, 1,
                    touch_huge_pages, &touch);
    }
    return !touch.failed;
}

struct fill {
    float *values;
    float value;
};

static void fill_values(void *context, uint64_t begin, uint64_t end) {
    const struct fill fill = *(struct fill *)context;
    for (uint64_t i = begin; i < end; i++)
        fill.values[i] = fill.value;
}

static void fill_state(struct memory *memory, const struct tensor_record *tensor,
                       struct workers *workers) {
    const float value = memory->rule->initial_state(memory->control->groups[tensor->group].value);
    for (enum buffer buffer = BUFFER_SLOT; buffer < BUFFER_COUNT && value != 0; buffer++) {
        struct fill fill = {memory_at(memory, tensor, buffer, 0), value};
        if (fill.values)
            workers_run(workers, tensor->elements, MIB, fill_values, &fill);
    }
}

gradd_code memory_add_extent(struct memory *memory, uint32_t index, struct workers *workers,
                             gradd_error *error) {
    const struct extent *extent = &memory->control->extents[index];
    gradd_code code = GRADD_OK;
    enum region mapped = 0;
    while (mapped < REGION_COUNT && code == GRADD_OK) {
        code = grow_and_map(mapped, extent->span[mapped], &memory->extents[index][mapped], error);
        mapped += code == GRADD_OK;
    }
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT && code == GRADD_OK; buffer++)
        if (!touch_buffers(memory, index, buffer, workers))
            code = FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                        "the machine has less free memory than gradd's pool does; free some, or "
                        "lower the pool's capacity_mb");
    if (code != GRADD_OK) {
        /* gradd will give the next declaration the same place, and expects zeros there. */
        for (enum region region = 0; region < mapped; region++) {
            madvise(memory->extents[index][region], extent->span[region].size, MADV_REMOVE);
            munmap(memory->extents[index][region], extent->span[region].size);
        }
        return code;
    }
    for (uint32_t i = 0; i < extent->tensor_count && memory->rule->initial_state; i++)
        fill_state(memory, &memory->control->tensors[extent->first_tensor + i], workers);
    return GRADD_OK;
}
