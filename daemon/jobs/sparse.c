#include "daemon/jobs/sparse.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

gradd_code job_process(struct job *job, const struct process_spec *spec, struct waiter *waiter,
                       gradd_error *error) {
    TRY(catalog_check_number(&job->catalog, spec->tensor, error));
    const struct tensor *tensor = &job->catalog.tensors[spec->tensor];
    if (spec->reshaped && spec->reshaped->elements != tensor->record.elements)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the shape has %" PRIu64 " elements, but \"%s\" has %" PRIu64
                    "; check the shape",
                    spec->reshaped->elements, tensor->name, tensor->record.elements);
    const struct tensor_label *label =
        spec->reshaped ? &spec->reshaped->label : &job->control->labels[spec->tensor];
    static const struct hypers none;
    const struct step_spec step = {
        .number = spec->number,
        .groups = {&none, 1},
        .ready = &spec->tensor,
        .ready_count = 1,
        .request = {.max_grad_norm = INFINITY,
                    .in_blocks = spec->in_blocks,
                    .columns = label->dimensions == 2 ? label->shape[label->order[1] & 1] : 0},
    };
    bool unplaced;
    return job_step(job, &step, waiter, &unplaced, error);
}

gradd_code job_check_sifts(const struct job *job, gradd_error *error) {
    if (job->fate.code != GRADD_OK)
        return FAIL(error, job->fate.code == GRADD_UNAVAILABLE ? GRADD_UNAVAILABLE : GRADD_ABORTED,
                    "%s", job->fate.message);
    if (!job->catalog.sifts)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "job \"%s\" has no sparse manager; set sparse.enabled in its config",
                    job->name);
    return GRADD_OK;
}

gradd_code job_check_parameter(const struct job *job, const char *name, gradd_error *error) {
    for (uint32_t i = 0; i < job->catalog.count; i++)
        if (strcmp(job->catalog.tensors[i].name, name) == 0)
            return GRADD_OK;
    return FAIL(error, GRADD_NOT_FOUND,
                "job \"%s\" has no parameter \"%.255s\"; `gradctl sparse` lists them", job->name,
                name);
}

gradd_code job_set_threshold(struct job *job, const char *name, const double *threshold,
                             gradd_error *error) {
    TRY(job_check_sifts(job, error));
    if (threshold && !(*threshold >= 0 && *threshold <= FLT_MAX))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the threshold of \"%.255s\" must be finite and at least 0, not %g", name,
                    *threshold);
    TRY(job_check_parameter(job, name, error));
    for (uint32_t i = 0; i < job->catalog.count; i++)
        if (strcmp(job->catalog.tensors[i].name, name) == 0)
            sparse_set_threshold(&job->control->sparse[i], threshold);
    return GRADD_OK;
}
