#include "daemon/runner/team/asking.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "daemon/runner/checkpoint/image.h"
#include "daemon/runner/paging/pager.h"

struct question {
    uint32_t tensor, buffer;
    struct span bytes;
    uint64_t completed_steps;
};

enum outcome {
    GIVEN,       /* as many of the first bytes as it holds, which may be none */
    BUSY,        /* its main thread is at work */
    OUT_OF_STEP, /* it may be about to catch up */
    UNREADABLE,  /* why, as text */
};

struct answer {
    uint64_t outcome, completed_steps;
    char data[];
};

/* Of the bytes, those at their start that this rank holds, as they lie in its own array. */
static struct span held_start(const struct tensor_record *tensor, enum buffer buffer,
                              struct span bytes) {
    const uint64_t first = buffer_offset(tensor, buffer, tensor->held_first);
    if (bytes.offset < first)
        return (struct span){0};
    const uint64_t offset = bytes.offset - first;
    return (struct span){offset, min_u64(bytes.size, excess(buffer_size(tensor, buffer), offset))};
}

static gradd_code read_own(struct device *device, uint32_t tensor, enum buffer buffer,
                           struct span bytes, char *out, gradd_error *error) {
    struct pager *pager = device->memory->pager;
    TRY(pager_refresh(pager, error));
    if (device->gpu) /* which a thread that answers has not entered */
        gpu_enter(device->gpu);
    const gradd_code code = image_read_array(device, tensor, buffer, bytes, out, error);
    if (device->gpu)
        gpu_leave(device->gpu);
    TRY(code);
    return pager_settle(pager, error);
}

static enum outcome consider(const struct memory *memory, const struct question *question,
                             bool at_rest, struct span *held) {
    const struct job_control *control = memory->control;
    if (!holds_any(team_holding(&control->team)) || question->buffer >= BUFFER_COUNT ||
        question->buffer < BUFFER_MASTER || !buffer_is_held(question->buffer))
        return GIVEN;
    if (!at_rest || control->committing)
        return BUSY;
    if (question->tensor >= memory->cuts.count.tensors)
        return OUT_OF_STEP;
    const struct tensor_record *tensor = &control->tensors[question->tensor];
    const struct span start = held_start(tensor, question->buffer, question->bytes);
    if (start.size && (question->completed_steps != control->progress.completed_steps ||
                       !buffer_in(tensor->in_use, question->buffer)))
        return OUT_OF_STEP;
    *held = (struct span){start.offset, min_u64(start.size, MAX_READ_BYTES)};
    return GIVEN;
}

static void *answer(void *context, const void *data, size_t size, bool at_rest, size_t *length) {
    struct device *device = context;
    struct question question = {0};
    struct span held = {0};
    gradd_error error;
    memcpy(&question, data, min_u64(size, sizeof question));
    const enum outcome outcome = consider(device->memory, &question, at_rest, &held);
    struct answer *out = malloc(sizeof *out + max_u64(held.size, sizeof error.message));
    if (!out)
        return NULL;
    *out =
        (struct answer){outcome, at_rest ? device->memory->control->progress.completed_steps : 0};
    *length = sizeof *out + held.size;
    if (held.size &&
        read_own(device, question.tensor, question.buffer, held, out->data, &error) != GRADD_OK) {
        out->outcome = UNREADABLE;
        *length = (size_t)(stpcpy(out->data, error.message) - (char *)out);
    }
    return out;
}

void asking_rest(struct member *member, struct device *device, bool resting) {
    if (member)
        member_rest(member, resting, answer, device);
}

static gradd_code others_have_gone(const struct job_control *control, uint32_t tensor,
                                   const char *why, gradd_error *error) {
    return FAIL(
        error, GRADD_PEER_LOST,
        "another rank holds state of \"%.200s\", and must stay until it has been read: call "
        "opt.sync() on every rank after saving, or save with opt.checkpoint() (%.600s)",
        control->labels[tensor].name, why);
}

/* Waits while that rank cannot say, and sets how many bytes it gave. */
static gradd_code ask(struct member *member, const struct memory *memory, uint32_t rank,
                      const struct question *question, char *out, uint64_t *given,
                      gradd_error *error) {
    const struct team_config *config = &memory->config.team;
    const char *name = memory->control->labels[question->tensor].name;
    struct clock clock = {0};
    const double began = clock_read(&clock);
    for (double in_step_at = began;; nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL)) {
        AUTO_FREE struct answer *found = NULL;
        size_t size = 0;
        atomic_fetch_add(&memory->control->heartbeat, 1);
        const gradd_code code =
            member_ask(member, rank, question, sizeof *question, (void **)&found, &size, error);
        *given = 0;
        if (code == GRADD_NOT_FOUND)
            return GRADD_OK;
        if (code != GRADD_OK && code != TEAM_REGROUPS)
            return others_have_gone(memory->control, question->tensor, error->message, error);
        const uint64_t outcome = size >= sizeof *found ? found->outcome : BUSY;
        size = excess(size, sizeof *found);
        if (outcome == GIVEN) {
            memcpy(out, found->data, *given = min_u64(size, question->bytes.size));
            return GRADD_OK;
        }
        if (outcome == UNREADABLE)
            return FAIL(error, GRADD_INTERNAL, "rank %u cannot read its state of \"%.200s\": %.*s",
                        rank, name, (int)min_u64(size, 700), found->data);
        const double now = clock_read(&clock);
        in_step_at = outcome == OUT_OF_STEP ? in_step_at : now;
        if (outcome == OUT_OF_STEP && now - in_step_at > config->peer_timeout)
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "rank %u, which is at step %" PRIu64 ", lacks the state of \"%.200s\" at "
                        "step %" PRIu64 "; give every rank the same model, settings and calls",
                        rank, found->completed_steps, name, question->completed_steps);
        if (now - began > config->step_timeout)
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "rank %u, which holds state of \"%.200s\", was busy for "
                        "fault_tolerance.step_timeout (%g s); see its daemon's log",
                        rank, name, config->step_timeout);
    }
}

static gradd_code ask_around(struct member *member, const struct memory *memory,
                             const struct question *question, char *out, uint64_t *given,
                             gradd_error *error) {
    static uint32_t rank; /* the last to give any, which most likely has what follows */
    const struct team_record *record = &memory->control->team;
    const uint32_t size = record->place.world_size;
    for (uint32_t asked = 0; member && asked < size; asked++, rank++) {
        if ((rank %= size) == record->place.rank)
            continue;
        TRY(ask(member, memory, rank, question, out, given, error));
        if (*given)
            return GRADD_OK;
    }
    return others_have_gone(memory->control, question->tensor,
                            record->over ? record->ending : "no rank that is left has it", error);
}

gradd_code asking_read(struct member *member, struct device *device, struct copy_command wanted,
                       char *out, gradd_error *error) {
    const struct job_control *control = device->memory->control;
    for (uint64_t done = 0, given = 0; done < wanted.size; done += given) {
        const struct question question = {wanted.tensor,
                                          wanted.buffer,
                                          {wanted.offset + done, wanted.size - done},
                                          control->progress.completed_steps};
        const struct span own =
            held_start(&control->tensors[wanted.tensor], wanted.buffer, question.bytes);
        if ((given = own.size))
            TRY(read_own(device, wanted.tensor, wanted.buffer, own, out + done, error));
        else
            TRY(ask_around(member, device->memory, &question, out + done, &given, error));
    }
    return GRADD_OK;
}
