#include <string.h>
#include <sys/socket.h>

#include "client/lib/job.h"

/* Of gradients. Small tensors wait for a larger one, so that they wake nobody. */
#define LEAST_ANNOUNCED (256 * KIB)

static bool make_room(struct announcer *own, uint32_t tensors) {
    if (own->tensor_count == tensors)
        return true;
    struct passes *passes = reallocarray(own->passes, tensors, sizeof *passes);
    if (!passes)
        return false;
    memset(passes + own->tensor_count, 0, (tensors - own->tensor_count) * sizeof *passes);
    own->passes = passes;
    own->tensor_count = tensors;
    return true;
}

/* With several backward passes to a step, only the last one's gradient is worth sending. */
static bool is_likely_last(struct passes *passes, uint64_t step) {
    if (passes->step != step)
        *passes = (struct passes){step, 0, passes->seen};
    return ++passes->seen >= passes->expected;
}

gradd_code gradd_job_announce(gradd_job *job, uint32_t tensor, gradd_error *error) {
    struct announcer *own = &job->announcer;
    const uint64_t step = job->progress.completed_steps + 1;
    gradd_buffer gradient;
    TRY(layout_find(&job->layout, tensor, "gradient", &gradient, error));
    if (!job->progress.replica || job->door < 0 || forks_in_child() ||
        !make_room(own, job->layout.tensor_count) || !is_likely_last(&own->passes[tensor], step))
        return GRADD_OK;
    if (own->next.step != step)
        own->next_bytes = own->next_count = 0;
    own->next.step = step;
    own->next.tensors[own->next_count++] = tensor;
    own->next_bytes += gradient.size;
    if (own->next_bytes < LEAST_ANNOUNCED && own->next_count < MOST_ANNOUNCED)
        return GRADD_OK;
    /* The door fills up while the runner is busy. Then these go with the next ones. */
    const bool sent = send(job->door, &own->next, announcement_size(own->next_count),
                           MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
    if (sent || own->next_count == MOST_ANNOUNCED)
        own->next_bytes = own->next_count = 0;
    return GRADD_OK;
}
