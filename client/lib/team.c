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
    message.secret = (ProtobufCBinaryData){sizeof team->secret, (uint8_t *)team->secret};
    return EXCHANGE(job, JOIN, join, &message, RESTORED, error);
}

gradd_code gradd_job_sync(gradd_job *job, uint32_t first_tensor, gradd_error *error) {
    TRY(job_check_usable(job, error));
    Gradd__V1__Sync message = GRADD__V1__SYNC__INIT;
    message.first_tensor = first_tensor;
    return EXCHANGE(job, SYNC, sync, &message, RESTORED, error);
}
