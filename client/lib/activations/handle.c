/* A job's activation settings, and the life of a gradd_activations. */
#include "client/lib/activations/handle.h"

#include <stdatomic.h>

#include "client/lib/threads.h"
#include "common/config.h"
#include "common/util.h"

gradd_code gradd_activations_settings(const char *config, gradd_activation_settings *out,
                                      gradd_error *error) {
    struct job_config job;
    TRY(settings_parse(&job_settings, config ? config : "", &job, error));
    *out = (gradd_activation_settings){
        .checkpoint_ratio = job.activations.checkpoint_ratio,
        .compression_ratio = job.activations.compression_ratio,
        .parking = (gradd_parking)job.activations.parking,
    };
    return GRADD_OK;
}

gradd_code gradd_activations_open(int device, gradd_activations **out, gradd_error *error) {
    enum isa isa;
    TRY(threads_isa(&isa, error));
    gradd_activations *activations = calloc(1, sizeof *activations);
    if (!activations)
        return FAIL_NO_MEMORY(error);
    const gradd_code code =
        device == GRADD_CPU ? GRADD_OK : gpu_open(device, &activations->gpu, error);
    if (code != GRADD_OK) {
        free(activations);
        return code;
    }
    activations->references = 1;
    activations->isa = isa;
    activations->process = getpid();
    pthread_mutex_init(&activations->lock, NULL);
    *out = activations;
    return GRADD_OK;
}

gradd_code activations_enter(gradd_activations *activations, gradd_error *error) {
    if (activations->process != getpid())
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "these activations belong to the process that forked this one; start trainers "
                    "with \"spawn\"");
    pthread_mutex_lock(&activations->lock);
    if (activations->gpu)
        gpu_enter(activations->gpu);
    return GRADD_OK;
}

gradd_code activations_leave(gradd_activations *activations, gradd_error *error) {
    gradd_code code = GRADD_OK;
    if (activations->gpu) {
        gpu_leave(activations->gpu);
        code = gpu_check(activations->gpu, error);
    }
    pthread_mutex_unlock(&activations->lock);
    return code;
}

static void leave_gpu(gradd_activations *activations) {
    struct gpu *gpu = activations->gpu;
    gpu_enter(gpu);
    if (activations->copies)
        gpu_stream_finish(gpu, activations->copies);
    for (const struct lot *lot = activations->lots; lot; lot = lot->next)
        gpu_unpin(gpu, lot->buffer.data);
    gpu_event_destroy(gpu, activations->ready);
    gpu_stream_destroy(gpu, activations->copies);
    gpu_leave(gpu);
    gpu_release(gpu);
}

void gradd_activations_free(gradd_activations *activations) {
    if (!activations || atomic_fetch_sub(&activations->references, 1) != 1)
        return;
    if (activations->gpu && activations->process == getpid()) /* CUDA does not survive a fork */
        leave_gpu(activations);
    for (struct lot *lot; (lot = activations->lots); free(lot)) {
        activations->lots = lot->next;
        cleanup_close(&lot->buffer.fd);
        gradd_mapping_release(lot->buffer.mapping);
    }
    free(activations);
}
