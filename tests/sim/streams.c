/* Streams and events. */
#include "tests/sim/parts.h"

struct CUevent_st {
    struct object object;
    bool timed;
    struct point record; /* the latest */
    unsigned queries;    /* since that */
    double seconds;
};

CUresult stream_resolve(CUstream *stream) {
    REQUIRE(*stream != CU_STREAM_PER_THREAD, CUDA_ERROR_NOT_SUPPORTED);
    if (!*stream || *stream == CU_STREAM_LEGACY)
        *stream = context_current()->null_stream;
    return object_is_here(*stream, KIND_STREAM) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(phStream && Flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!device_is_full(), CUDA_ERROR_OUT_OF_MEMORY); /* a real driver does so at times */
    *phStream = object_create(KIND_STREAM, context_current(), sizeof **phStream);
    (*phStream)->blocking = Flags != CU_STREAM_NON_BLOCKING;
    return CUDA_SUCCESS;
}

/* Its work stays queued. */
CUresult cuStreamDestroy(CUstream hStream) {
    ENTER(NEEDS_CONTEXT);
    PROPAGATE(stream_resolve(&hStream));
    REQUIRE(hStream != context_current()->null_stream, CUDA_ERROR_INVALID_HANDLE);
    hStream->object.kind = KIND_DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    if (hStream == context_current()->null_stream)
        queue_add(hStream, (struct work){0}); /* which waits for the blocking streams */
    queue_reach((struct point){hStream, hStream->queued});
    return health();
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    REQUIRE(object_is(hEvent, KIND_EVENT), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(Flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_INVALID_VALUE);
    if (!controls.ignore_waits)
        queue_add(hStream, (struct work){.after = hEvent->record});
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(phEvent && !(Flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)),
            CUDA_ERROR_INVALID_VALUE);
    *phEvent = object_create(KIND_EVENT, context_current(), sizeof **phEvent);
    (*phEvent)->timed = !(Flags & CU_EVENT_DISABLE_TIMING);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(object_is_here(hEvent, KIND_EVENT), CUDA_ERROR_INVALID_HANDLE);
    hEvent->object.kind = KIND_DESTROYED;
    return CUDA_SUCCESS;
}

/* An older record, on another stream, may run after the latest. */
static void run_record(const struct work *work, CUstream stream) {
    if (work->event->record.stream == stream)
        work->event->seconds = stream->object.context->busy_seconds;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    REQUIRE(object_is_here(hEvent, KIND_EVENT), CUDA_ERROR_INVALID_HANDLE);
    hEvent->queries = 0;
    hEvent->record.stream = hStream; /* already, because an eager stream runs the record at once */
    hEvent->record = queue_add(hStream, (struct work){.run = run_record, .event = hEvent});
    return CUDA_SUCCESS;
}

/* The first query runs nothing, and each later one a little more than the last. */
CUresult cuEventQuery(CUevent hEvent) {
    ENTER(NEEDS_HEALTH);
    REQUIRE(object_is(hEvent, KIND_EVENT), CUDA_ERROR_INVALID_HANDLE);
    if (point_passed(hEvent->record))
        return CUDA_SUCCESS;
    for (unsigned i = 0; i < hEvent->queries && queue_advance(hEvent->record); i++)
        continue;
    hEvent->queries++;
    PROPAGATE(health());
    return point_passed(hEvent->record) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static bool has_time(CUevent event) {
    return object_is_here(event, KIND_EVENT) && event->timed && event->record.stream;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(pMilliseconds, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(has_time(hStart) && has_time(hEnd), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(point_passed(hStart->record) && point_passed(hEnd->record), CUDA_ERROR_NOT_READY);
    *pMilliseconds = (float)((hEnd->seconds - hStart->seconds) * 1e3 * controls.slowdown);
    return CUDA_SUCCESS;
}
