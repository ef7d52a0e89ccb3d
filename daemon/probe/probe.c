#include "daemon/probe/probe.h"

#include "daemon/probe/report.h"
#include "daemon/probe/survey.h"

static void serve_next(struct probe *probe);

static void serve(uv_work_t *work) {
    struct probe *probe = CONTAINER_OF(work, struct probe, work);
    struct inquiry *inquiry = probe->served;
    inquiry->error.code = survey_run(probe, inquiry, &inquiry->error);
}

static void on_served(uv_work_t *work, int status) {
    (void)status;
    struct probe *probe = CONTAINER_OF(work, struct probe, work);
    struct inquiry *inquiry = probe->served;
    json_auto_t *report = inquiry->report;
    gradd_error error = inquiry->error;
    if (error.code == GRADD_OK)
        error.code = report_levels(probe, inquiry, report, &error);
    if (probe->stopping)
        jobs_check_open(probe->jobs, &error);
    probe->served = NULL;
    inquiry->done(inquiry, error.code ? NULL : report, error.code ? &error : NULL);
    serve_next(probe);
}

/* Operators go first, so that no user's flood keeps them waiting. */
static void serve_next(struct probe *probe) {
    if (probe->served || !probe->waiting)
        return;
    struct inquiry **link = &probe->waiting;
    while (*link && !(*link)->is_operator)
        link = &(*link)->next;
    link = *link ? link : &probe->waiting;
    struct inquiry *inquiry = probe->served = *link;
    *link = inquiry->next;
    const struct levels *levels = &probe->jobs->levels;
    for (uint32_t i = 0; i < levels->local_disk_count; i++)
        inquiry->disk_room[i] = excess(levels->disks[i].pool.capacity, levels->disks[i].pool.used);
    uv_queue_work(probe->jobs->loop, &probe->work, serve, on_served);
}

void probe_open(struct probe *probe, struct jobs *jobs) {
    probe->jobs = jobs;
    jobs->probe = probe;
}

void probe_ask(struct probe *probe, struct inquiry *inquiry) {
    inquiry->arrived = monotonic_seconds();
    struct inquiry **link = &probe->waiting;
    while (*link)
        link = &(*link)->next;
    *link = inquiry;
    serve_next(probe);
}

void probe_stop(struct probe *probe) { probe->stopping = true; }
