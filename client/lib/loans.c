#include <sys/mman.h>
#include <sys/stat.h>

#include "client/lib/job.h"

static gradd_code cannot_map(gradd_error *error) {
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "cannot map the job's state: %m; see `ulimit -v` and vm.max_map_count");
}

static bool map_over(void *address, struct span span, int flags, int fd) {
    return mmap(address, span.size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd,
                (off_t)span.offset) != MAP_FAILED;
}

static void remove_overlays(struct loans *loans, int state_fd) {
    while (loans->overlay_count) {
        struct guarded_memory *overlay = &loans->overlays[--loans->overlay_count];
        forks_forget_memory(overlay);
        if (state_fd >= 0)
            map_over(overlay->base, overlay->span, MAP_SHARED, state_fd);
    }
    free(loans->overlays);
    loans->overlays = NULL;
}

void loans_end(gradd_job *job) {
    remove_overlays(&job->loans, job->layout.fds[REGION_STATE]);
    job->loans.loan = LOAN_NONE;
}

void loans_free(struct loans *loans) {
    remove_overlays(loans, -1);
    free(loans->runs);
    *loans = (struct loans){0};
}

gradd_code loans_take(gradd_job *job, const Gradd__V1__Lent *lent, gradd_error *error) {
    struct loans *loans = &job->loans;
    struct spilled_run *runs = reallocarray(loans->runs, lent->n_runs + 1, sizeof *runs);
    if (!runs)
        return FAIL_NO_MEMORY(error);
    loans->runs = runs;
    for (loans->run_count = 0; loans->run_count < lent->n_runs; loans->run_count++) {
        const Gradd__V1__OnDisk *run = lent->runs[loans->run_count];
        if (FILE_COUNT + (size_t)run->file >= job->file_count)
            return FAIL(error, GRADD_INTERNAL, "the daemon has lent a file that the job lacks");
        runs[loans->run_count] = (struct spilled_run){run->offset, run->size, run->file};
    }
    return GRADD_OK;
}

/* Nothing moves during a loan, so the runs that were mapped earlier are among these. */
static gradd_code add_overlays(gradd_job *job, gradd_error *error) {
    struct loans *loans = &job->loans;
    remove_overlays(loans, -1);
    if (!(loans->overlays = calloc(loans->run_count + 1, sizeof *loans->overlays)))
        return FAIL_NO_MEMORY(error);
    for (const struct spilled_run *run = loans->runs; run < loans->runs + loans->run_count; run++) {
        const struct span span = {run->offset, run->size};
        void *address = layout_state_at(&job->layout, span);
        if (!address) /* a resumed job's, and not declared again yet */
            continue;
        struct guarded_memory *overlay = &loans->overlays[loans->overlay_count++];
        *overlay = (struct guarded_memory){address, span, job->files[FILE_COUNT + run->disk],
                                           .overlay = true};
        if (!map_over(address, span, MAP_SHARED, overlay->fd))
            return cannot_map(error);
        forks_guard_memory(overlay);
    }
    return GRADD_OK;
}

static gradd_code borrow(gradd_job *job, enum loan wanted, gradd_error *error) {
    struct loans *loans = &job->loans;
    TRY(job_check_usable(job, error));
    TRY(job_fetch_from_gpu(job, error));
    if (!loans->movable || (loans->loan >= wanted && loans->complete))
        return GRADD_OK;
    wanted = loans->loan > wanted ? loans->loan : wanted;
    Gradd__V1__Lend message = GRADD__V1__LEND__INIT;
    message.writable = wanted == LOAN_WRITE;
    loans->complete = false;
    TRY(EXCHANGE(job, LEND, lend, &message, LENT, error));
    if (message.writable)
        TRY(add_overlays(job, error));
    loans->loan = wanted;
    loans->complete = true;
    return GRADD_OK;
}

gradd_code gradd_job_fetch_state(gradd_job *job, gradd_error *error) {
    return borrow(job, LOAN_WRITE, error);
}

gradd_code gradd_job_snapshot(gradd_job *job, gradd_buffer *out, gradd_error *error) {
    const int fd = job->layout.fds[REGION_STATE];
    if (fd < 0)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "a job that streams maps nothing; use gradd_job_read()");
    TRY(borrow(job, LOAN_READ, error));
    struct stat info;
    if (fstat(fd, &info) != 0)
        return cannot_map(error);
    gradd_mapping *mapping;
    TRY(mapping_of_copy(fd, (uint64_t)info.st_size, &mapping, error));
    const struct loans *loans = &job->loans;
    for (const struct spilled_run *run = loans->runs; run < loans->runs + loans->run_count; run++) {
        if (run->offset > mapping->span.size || run->size > mapping->span.size - run->offset ||
            !map_over(mapping_at(mapping, run->offset), (struct span){run->offset, run->size},
                      MAP_PRIVATE | MAP_NORESERVE, job->files[FILE_COUNT + run->disk])) {
            const gradd_code code = cannot_map(error);
            gradd_mapping_release(mapping);
            return code;
        }
    }
    *out = (gradd_buffer){
        .data = mapping->base, .size = mapping->span.size, .fd = -1, .mapping = mapping};
    return GRADD_OK;
}
