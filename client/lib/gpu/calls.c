/* The public calls for tensors on a GPU. */
#include <sched.h>

#include "client/lib/job.h"

static void leave(struct link *const *link) { gpu_leave((*link)->gpu); }

/* Enters the job's GPU until the end of the block. */
#define ENTER(name, job)                                                                           \
    struct link *const name __attribute__((cleanup(leave))) = (job)->link;                         \
    gpu_enter((name)->gpu)

/* A failed CUDA call is the end of the job. */
static gradd_code conclude(gradd_job *job, gradd_code code, const gradd_error *cause,
                           gradd_error *error) {
    if (code == GRADD_OK)
        return code;
    gradd_error failure;
    error_set(&failure, code, "%s", cause->message);
    if (code == GRADD_ABORTED && job->fate.code == GRADD_OK)
        error_set(&failure, code,
                  "job \"%s\" failed: %.600s; restart the trainer from a checkpoint", job->name,
                  cause->message);
    return job_fail(job, &failure, error);
}

static gradd_code place(gradd_job *job, bool on_host, gradd_error *error) {
    job->link->placed = false;
    job->link->held = on_host;
    Gradd__V1__Place message = GRADD__V1__PLACE__INIT;
    message.on_host = on_host;
    return EXCHANGE(job, PLACE, place, &message, PLACED, error);
}

/* Even a refused request's groups may have asked for more state, which then has to be placed. */
gradd_code job_absorb_on_gpu(gradd_job *job, const Gradd__V1__Response *response,
                             gradd_error *error) {
    ENTER(link, job);
    gradd_error cause;
    gradd_code code = GRADD_OK;
    if (job->expected == GRADD__V1__RESPONSE__KIND_STEPPED) {
        const enum outcome taken = job->progress.updated ? UPDATED : STEPPED;
        code = pump_end(link, job->unplaced ? UNPLACED : response ? taken : REFUSED, &cause);
        link->placed &= response || !link->held;
    } else if (job->expected == GRADD__V1__RESPONSE__KIND_PLACED) {
        if (!response || response->placed->resident != link->resident)
            link_forget_copies(link);
        link->placed = response != NULL;
        link->held &= link->placed;
        if (response)
            link->resident = min_u64(response->placed->resident, link->cuts.count.segments);
        /* Otherwise it stays, or the daemon would take its room for state, and lose it again. */
        if (!response || link->resident == link->cuts.count.segments)
            ring_free(link);
    } else if (job->expected == GRADD__V1__RESPONSE__KIND_DECLARED) {
        link->placed &= !job->gpu.pooled;
        if (response && response->declared->gpu)
            code = link_add(link, &job->layout, response->declared, &cause);
    }
    /* The daemon has gone ahead, and the handle could not follow. */
    return conclude(job, code == GRADD_OK ? code : GRADD_ABORTED, &cause, error);
}

static gradd_code prove(gradd_job *job, gradd_error *error) {
    ENTER(link, job);
    return link_prove(link, error);
}

static gradd_code declare(gradd_job *job, const gradd_tensor *tensors, size_t count,
                          const char *offload_reason, gradd_error *error) {
    Gradd__V1__Declare message = GRADD__V1__DECLARE__INIT;
    message.gpu = (char *)gpu_info(job->link->gpu)->uuid;
    message.offload_reason = (char *)offload_reason;
    return job_declare(job, tensors, count, message, error);
}

/* Only the runner finds out whether the GPU really has room, or can be opened. */
static gradd_code declare_first(gradd_job *job, const gradd_tensor *tensors, size_t count,
                                gradd_error *error) {
    gradd_error first;
    gradd_code code = prove(job, &first);
    if (code == GRADD_OK)
        code = declare(job, tensors, count, "", &first);
    if (code != GRADD_RESOURCE_EXHAUSTED && code != GRADD_UNIMPLEMENTED &&
        code != GRADD_PERMISSION_DENIED)
        return conclude(job, code, &first, error);
    const gradd_code second = declare(job, tensors, count, first.message, error);
    if (second == GRADD_FAILED_PRECONDITION && code == GRADD_RESOURCE_EXHAUSTED)
        return FAIL(error, code, "%s", first.message);
    return second;
}

static gradd_code choose_gpu(gradd_job *job, int device, gradd_error *error) {
    if (job->door < 0)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "a job with tensors on a GPU must share memory; open it without `stream`");
    if (job->link && job->link->ordinal != device && !job_is_on_gpu(job)) {
        link_free(job->link);
        job->link = NULL;
    }
    if (!job->link)
        return link_open(device, job->door, &job->gpu, &job->link, error);
    if (job->link->ordinal != device)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "a job has one GPU, and this one's is number %d; make an optimizer for each",
                    job->link->ordinal);
    return GRADD_OK;
}

gradd_code gradd_job_declare_on_gpu(gradd_job *job, int device, const gradd_tensor *tensors,
                                    size_t count, gradd_error *error) {
    TRY(job_check_usable(job, error));
    TRY(choose_gpu(job, device, error));
    if (count && !job_is_on_gpu(job))
        return declare_first(job, tensors, count, error);
    const gradd_code code = declare(job, tensors, count, "", error);
    /* The job's own state may be what fills the GPU. */
    if (code == GRADD_RESOURCE_EXHAUSTED && job->link->resident &&
        job->offload != GRADD_OFFLOAD_NEVER && place(job, true, NULL) == GRADD_OK)
        return declare(job, tensors, count, "", error);
    return code;
}

const gradd_gpu *gradd_job_gpu(const gradd_job *job) { return &job->gpu; }

gradd_code gradd_job_bind(gradd_job *job, uint32_t tensor, void *weights, const void *gradient,
                          gradd_error *error) {
    TRY(job_check_usable(job, error));
    struct link_tensor *found = link_tensor(job->link, tensor, error);
    if (!found)
        return GRADD_INVALID_ARGUMENT;
    if (job->gpu.pooled)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "tensor %u is in the GPU's pool; use its buffers' device_data", tensor);
    if ((uintptr_t)weights % found->element_size[WEIGHTS] ||
        (found->host[GRADIENT] && (uintptr_t)gradient % found->element_size[GRADIENT]))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the weights or the gradient of tensor %u are not aligned to their elements",
                    tensor);
    found->device[WEIGHTS] = weights;
    found->device[GRADIENT] = (char *)gradient;
    return GRADD_OK;
}

static void announce_arrivals(gradd_job *job) {
    for (uint32_t tensor; link_take_arrival(job->link, &tensor);)
        gradd_job_announce(job, tensor, NULL);
}

gradd_code gradd_job_offer(gradd_job *job, uint32_t tensor, const void *gradient, bool add,
                           void *stream, gradd_error *error) {
    TRY(job_check_usable(job, error));
    if (!link_tensor(job->link, tensor, error))
        return GRADD_INVALID_ARGUMENT;
    ENTER(link, job);
    gradd_error cause;
    TRY(conclude(job, link_offer(link, tensor, gradient, add, stream, &cause), &cause, error));
    announce_arrivals(job);
    return GRADD_OK;
}

gradd_code job_fetch_from_gpu(gradd_job *job, gradd_error *error) {
    if (!job->gpu.pooled || (job->link->placed && job->link->held))
        return GRADD_OK;
    return place(job, true, error);
}

static enum errand_state run_pump(void *job) {
    ENTER(link, (gradd_job *)job);
    return pump_run(link);
}

static gradd_code begin(gradd_job *job, const Gradd__V1__Step *message, gpu_stream stream,
                        gradd_error *error) {
    ENTER(link, job);
    gradd_error cause;
    return conclude(job, pump_begin(link, message, &job->progress, stream, &cause), &cause, error);
}

/* The caller runs ahead of its GPU, which may have much of backward left. A step would wait for
 * that anyway, and the runner hears no announcement within one. */
static void follow_backward(gradd_job *job) {
    ENTER(link, job);
    for (announce_arrivals(job); link->arrivals.count && gpu_check(link->gpu, NULL) == GRADD_OK;
         announce_arrivals(job))
        sched_yield();
}

gradd_code job_step_on_gpu(gradd_job *job, Gradd__V1__Step *message, const gradd_step *step,
                           gradd_error *error) {
    const struct link *link = job->link;
    bool due = job->gpu.pooled && (!link->placed || (link->held && !step->hold_state));
    const bool hold = step->hold_state && link->held;
    if (link->arrivals.count)
        follow_backward(job);
    for (;; due = true) {
        const gradd_code placed = due ? place(job, hold, error) : GRADD_OK;
        job->step_unsent = placed == GRADD_INTERRUPTED;
        TRY(placed);
        TRY(begin(job, message, step->stream, error));
        job->session.errand = (struct errand){run_pump, job};
        const gradd_code code = EXCHANGE(job, STEP, step, message, STEPPED, error);
        if (code != GRADD_FAILED_PRECONDITION || !job->unplaced)
            return code;
    }
}
