/* A job that spans ranks. */
#include <string.h>

#include "client/lib/job.h"

gradd_code gradd_job_host(gradd_job *job, gradd_team *team, gradd_error *error) {
    TRY(job_check_usable(job, error));
    TRY(check_reserved(team->reserved, COUNT_OF(team->reserved), error));
    Gradd__V1__Host message = GRADD__V1__HOST__INIT;
    message.world_size = team->world_size;
    message.loopback = team->loopback;
    TRY(EXCHANGE(job, HOST, host, &message, HOSTED, error));
    const Gradd__V1__Hosted *hosted = job->response->hosted;
    if (hosted->secret.len != sizeof team->secret)
        return FAIL(error, GRADD_INTERNAL,
                    "the daemon's secret has another size; upgrade libgradd");
    team->port = (uint16_t)hosted->port;
    memcpy(team->secret, hosted->secret.data, sizeof team->secret);
    return GRADD_OK;
}

gradd_code gradd_job_join(gradd_job *job, const gradd_team *team, gradd_error *error) {
    TRY(job_check_usable(job, error));
    TRY(check_reserved(team->reserved, COUNT_OF(team->reserved), error));
    Gradd__V1__Join message = GRADD__V1__JOIN__INIT;
    message.rank = team->rank;
    message.world_size = team->world_size;
    message.address = (char *)(team->address ? team->address : "");
    message.port = team->port;
    message.apart = team->apart;
    message.late = team->late;
    message.on_gpu = team->on_gpu;
    message.nccl_library = (char *)(team->nccl_library ? team->nccl_library : "");
    message.secret = (ProtobufCBinaryData){sizeof team->secret, (uint8_t *)team->secret};
    return EXCHANGE(job, JOIN, join, &message, RESTORED, error);
}

gradd_code gradd_job_sync(gradd_job *job, uint32_t first_tensor, gradd_error *error) {
    TRY(job_check_usable(job, error));
    Gradd__V1__Sync message = GRADD__V1__SYNC__INIT;
    message.first_tensor = first_tensor;
    message.number = ++job->syncs;
    if (job->link)
        link_distrust_weights(job->link);
    return EXCHANGE(job, SYNC, sync, &message, RESTORED, error);
}

void job_take_standing(gradd_job *job, const Gradd__V1__Standing *message) {
    if (!message)
        return;
    job->standing = (gradd_standing){
        .situation = (gradd_situation)message->situation,
        .newest_steps = message->newest_steps,
        .resumable = message->resumable,
        .behind = message->behind,
        .donor = message->donor,
        .record_size = message->record_size,
        .held_begin = message->held_begin,
        .held_end = message->held_end,
        .served = message->served,
    };
}

const gradd_standing *gradd_job_standing(const gradd_job *job) { return &job->standing; }

static gradd_code catch_up(gradd_job *job, bool record_only, Gradd__V1__Span *span,
                           gradd_error *error) {
    TRY(records_find_room(job, job->standing.record_size, span, error));
    Gradd__V1__CatchUp message = GRADD__V1__CATCH_UP__INIT;
    message.record = span;
    message.record_only = record_only;
    return EXCHANGE(job, CATCH_UP, catch_up, &message, RESTORED, error);
}

gradd_code gradd_job_fetch_record(gradd_job *job, const void **record, gradd_error *error) {
    TRY(job_check_usable(job, error));
    Gradd__V1__Span span;
    do /* the donor changes when a rank is lost, or has loaded a checkpoint since */
        TRY(catch_up(job, true, &span, error));
    while (span.size != job->standing.record_size);
    *record = span.size ? mapping_at(job->records.window, span.offset) : NULL;
    return GRADD_OK;
}

gradd_code gradd_job_catch_up(gradd_job *job, gradd_error *error) {
    TRY(job_check_usable(job, error));
    if (job->standing.behind) {
        TRY(gradd_job_fetch_state(job, error));
        if (job->link)
            link_distrust_weights(job->link);
        job->reloaded_count = 0;
    }
    return catch_up(job, false, &(Gradd__V1__Span){0}, error);
}
