/* The trainer's records, and the public calls for checkpoints. */
#include <stdio.h>
#include <string.h>

#include "client/lib/job.h"

/* Records grow a little from step to step, and room is never given back. */
enum { SPARE_BYTES = 4096 };

gradd_code records_reach(gradd_job *job, struct span span, gradd_error *error) {
    const gradd_mapping *old = job->records.window;
    uint64_t begin = span.offset / HUGE_PAGE * HUGE_PAGE;
    uint64_t end = span.offset + span.size;
    if (!span.size || job->door < 0 ||
        (old && begin >= old->span.offset && end <= old->span.offset + old->span.size))
        return GRADD_OK;
    if (old) {
        begin = min_u64(begin, old->span.offset);
        end = max_u64(end, old->span.offset + old->span.size);
    }
    gradd_mapping *window;
    TRY(mapping_of_file(job->layout.fds[REGION_STATE], (struct span){begin, end - begin}, &window,
                        error));
    records_free(&job->records);
    job->records.window = window;
    return GRADD_OK;
}

void records_free(struct records *records) {
    if (records->window)
        forks_forget_memory(&records->window->guard);
    gradd_mapping_release(records->window);
    records->window = NULL;
}

gradd_code records_find_room(gradd_job *job, uint64_t size, Gradd__V1__Span *out,
                             gradd_error *error) {
    gradd__v1__span__init(out);
    if (!size)
        return GRADD_OK;
    if (job->door < 0)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "only a job that shares memory has records; open it without `stream`");
    const struct records *records = &job->records;
    if (size > records->room.size / 2) {
        Gradd__V1__Reserve message = GRADD__V1__RESERVE__INIT;
        message.size = 2 * round_up(min_u64(size, MAX_TENSOR_ELEMENTS) / 4 * 5 + 4, SPARE_BYTES);
        TRY(EXCHANGE(job, RESERVE, reserve, &message, RESERVED, error));
    }
    const bool first_is_taken =
        records->committed.size && records->committed.offset == records->room.offset;
    out->offset = records->room.offset + (first_is_taken ? records->room.size / 2 : 0);
    out->size = size;
    return GRADD_OK;
}

gradd_code records_write(gradd_job *job, const void *record, uint64_t size, Gradd__V1__Span *out,
                         gradd_error *error) {
    TRY(records_find_room(job, record ? size : 0, out, error));
    if (out->size)
        memcpy(mapping_at(job->records.window, out->offset), record, size);
    return GRADD_OK;
}

void *gradd_job_record(const gradd_job *job, uint64_t *size) {
    const struct records *records = &job->records;
    *size = records->window ? records->committed.size : 0;
    return *size ? mapping_at(records->window, records->committed.offset) : NULL;
}

const gradd_checkpoints *gradd_job_checkpoints(const gradd_job *job) { return &job->checkpoints; }

void job_take_checkpoints(gradd_job *job, const Gradd__V1__Checkpoints *message) {
    gradd_checkpoints *own = &job->checkpoints;
    if (!message)
        return;
    own->started = message->started;
    own->finished = message->finished;
    own->failed = message->failed;
    own->step = message->step;
    (void)snprintf(own->path, sizeof own->path, "%s", message->path);
    (void)snprintf(own->failure, sizeof own->failure, "%s", message->failure);
}

/* The runner has another working directory. Null becomes empty. */
static gradd_code absolute(const char *path, char out[PATH_MAX], gradd_error *error) {
    char here[PATH_MAX] = "";
    if (path && !*path)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "the directory is empty text; name one");
    if (path && *path != '/' && !getcwd(here, sizeof here))
        return FAIL(error, GRADD_INVALID_ARGUMENT, "cannot tell where \"%.200s\" is: %m", path);
    if (snprintf(out, PATH_MAX, "%s%s%s", here, *here ? "/" : "", path ? path : "") >= PATH_MAX)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "\"%.200s\" is too long a path", path);
    return GRADD_OK;
}

gradd_code gradd_job_checkpoint(gradd_job *job, const char *directory, const void *record,
                                uint64_t record_size, gradd_error *error) {
    TRY(job_check_usable(job, error));
    char path[PATH_MAX];
    TRY(absolute(directory, path, error));
    Gradd__V1__Span span;
    TRY(records_write(job, record, record_size, &span, error));
    if (!record) {
        span.offset = job->records.committed.offset;
        span.size = job->records.committed.size;
    }
    Gradd__V1__Checkpoint message = GRADD__V1__CHECKPOINT__INIT;
    message.directory = path;
    message.record = &span;
    return EXCHANGE(job, CHECKPOINT, checkpoint, &message, CHECKPOINTS, error);
}

gradd_code gradd_job_await_checkpoint(gradd_job *job, bool wait, gradd_error *error) {
    TRY(job_check_usable(job, error));
    Gradd__V1__AwaitCheckpoint message = GRADD__V1__AWAIT_CHECKPOINT__INIT;
    message.wait = wait;
    return EXCHANGE(job, AWAIT_CHECKPOINT, await_checkpoint, &message, CHECKPOINTS, error);
}

static gradd_code load(gradd_job *job, const gradd_found *found, bool record_only,
                       Gradd__V1__Span *span, gradd_error *error) {
    TRY(records_find_room(job, found->record_size, span, error));
    Gradd__V1__Load message = GRADD__V1__LOAD__INIT;
    message.path = (char *)found->path;
    message.record = span;
    message.record_only = record_only;
    return EXCHANGE(job, LOAD, load, &message, RESTORED, error);
}

gradd_code gradd_job_find_checkpoint(gradd_job *job, const char *directory, gradd_found *out,
                                     gradd_error *error) {
    return gradd_job_find_checkpoint_between(job, directory, 0, 0, out, error);
}

gradd_code gradd_job_find_checkpoint_between(gradd_job *job, const char *directory, uint64_t least,
                                             uint64_t below, gradd_found *out, gradd_error *error) {
    TRY(job_check_usable(job, error));
    char path[PATH_MAX];
    TRY(absolute(directory, path, error));
    Gradd__V1__Find message = GRADD__V1__FIND__INIT;
    message.directory = path;
    message.least_steps = least;
    message.below_steps = below;
    TRY(EXCHANGE(job, FIND, find, &message, FOUND, error));
    const Gradd__V1__Found *found = job->response->found;
    *out =
        (gradd_found){.completed_steps = found->completed_steps, .record_size = found->record_size};
    out->run = found->run;
    out->held_begin = found->held_begin;
    out->held_end = found->held_end;
    (void)snprintf(out->path, sizeof out->path, "%s", found->path);
    (void)snprintf(out->skipped, sizeof out->skipped, "%s", found->skipped);
    if (!out->record_size)
        return GRADD_OK;
    Gradd__V1__Span span;
    TRY(load(job, out, true, &span, error));
    out->record = mapping_at(job->records.window, span.offset);
    return GRADD_OK;
}

gradd_code gradd_job_load_checkpoint(gradd_job *job, const gradd_found *found, gradd_error *error) {
    TRY(job_check_usable(job, error));
    TRY(job_fetch_from_gpu(job, error)); /* but no loan, which would fetch a peer's pages too */
    if (job->link)
        link_distrust_weights(job->link);
    Gradd__V1__Span span;
    TRY(load(job, found, false, &span, error));
    job->reloaded_count = 0;
    return GRADD_OK;
}
