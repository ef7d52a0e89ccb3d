/* Memory of the daemon's pools for a trainer's own use. */
#include "client/lib/job.h"

gradd_code scratch_take(gradd_job *job, const Gradd__V1__OnDisk *given, gradd_error *error) {
    const size_t file = job->scratch_on_disk ? FILE_COUNT + (size_t)given->file : REGION_GRADIENTS;
    if (file >= job->file_count)
        return FAIL(error, GRADD_INTERNAL,
                    "the daemon has given scratch in a file that the job lacks");
    gradd_mapping **all =
        reallocarray(job->scratch, job->scratch_count + 1, sizeof(gradd_mapping *));
    if (!all)
        return FAIL_NO_MEMORY(error);
    job->scratch = all;
    TRY(mapping_of_file(job->files[file], (struct span){given->offset, given->size},
                        &all[job->scratch_count], error));
    job->scratch_count++;
    return GRADD_OK;
}

void scratch_free(gradd_job *job) {
    for (size_t i = 0; i < job->scratch_count; i++)
        mapping_leave(job->scratch[i], false);
    free(job->scratch);
}

gradd_code gradd_job_scratch(gradd_job *job, gradd_scratch_kind kind, uint64_t size,
                             gradd_buffer *out, gradd_error *error) {
    TRY(job_check_usable(job, error));
    if (kind != GRADD_SCRATCH_HOST && kind != GRADD_SCRATCH_DISK)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "%d is not a gradd_scratch_kind", kind);
    Gradd__V1__Scratch message = GRADD__V1__SCRATCH__INIT;
    message.size = size;
    message.on_disk = job->scratch_on_disk = kind == GRADD_SCRATCH_DISK;
    TRY(EXCHANGE(job, SCRATCH, scratch, &message, SCRATCH, error));
    gradd_mapping *mapping = job->scratch[job->scratch_count - 1];
    *out = (gradd_buffer){.data = mapping->base,
                          .size = mapping->span.size,
                          .fd = mapping->guard.fd,
                          .offset = mapping->span.offset,
                          .mapping = mapping};
    return GRADD_OK;
}
