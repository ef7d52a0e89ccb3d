/* Queued work, and when it runs. Work waits only for what was queued before it, so there are no
 * cycles. After a sticky error it is dropped instead of run. */
#include "tests/sim/parts.h"

/* The streams with work. The one that got some last comes first, so that draining runs a consumer
 * before the producer for which it forgot to wait. */
static CUstream busy;

static struct point end_of(CUstream stream) { return (struct point){stream, stream->queued}; }

static void unlist(CUstream stream) {
    CUstream *link = &busy;
    while (*link != stream)
        link = &(*link)->next_busy;
    *link = stream->next_busy;
}

static void append(CUstream stream, struct work work) {
    struct work *added = allocate(sizeof *added);
    *added = work;
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
}

/* The legacy null stream and the blocking streams of its context wait for each other. */
static bool waits_implicitly(CUstream stream, CUstream other) {
    CUstream null_stream = stream->object.context->null_stream;
    return other->object.context == stream->object.context &&
           ((stream == null_stream && other->blocking) ||
            (other == null_stream && stream->blocking));
}

struct point queue_add(CUstream stream, struct work work) {
    if (stream->first)
        unlist(stream);
    for (CUstream other = busy; other; other = other->next_busy)
        if (waits_implicitly(stream, other))
            append(stream, (struct work){.after = end_of(other)});
    append(stream, work);
    stream->next_busy = busy;
    busy = stream;
    if (controls.posing && stream == stream->object.context->null_stream)
        queue_reach(end_of(stream));
    return end_of(stream);
}

static bool is_next(CUstream stream) { return stream->first && point_passed(stream->first->after); }

static bool can_run(CUstream stream) {
    if (!is_next(stream))
        return false;
    struct work *work = stream->first;
    struct guest_kernel *kernel = &work->guest.kernel;
    if (kernel->advance && (health() != CUDA_SUCCESS ||
                            kernel->advance(kernel->context, work->guest.to, work->guest.from)))
        kernel->advance = NULL;
    return !kernel->advance;
}

static void run_first(CUstream stream) {
    struct work *work = stream->first;
    stream->first = work->next;
    stream->done++;
    if (!stream->first)
        unlist(stream);
    if (work->run && health() == CUDA_SUCCESS) {
        const double start = monotonic_seconds();
        work->run(work, stream);
        stream->object.context->busy_seconds += monotonic_seconds() - start;
    }
    free(work->data);
    free(work);
}

bool queue_advance(struct point point) {
    if (point_passed(point))
        return false;
    CUstream stream = point.stream;
    while (!is_next(stream))
        stream = stream->first->after.stream;
    if (!can_run(stream))
        return false;
    run_first(stream);
    return true;
}

void queue_reach(struct point point) {
    while (!point_passed(point))
        if (!queue_advance(point))
            usleep(1000);
}

void queue_drain(CUcontext context) {
    for (CUstream stream = busy; stream;)
        if (stream->object.context == context) {
            queue_reach(end_of(stream));
            stream = busy;
        } else {
            stream = stream->next_busy;
        }
}

static bool one_in(unsigned count) {
    controls.seed = controls.seed * 6364136223846793005U + 1442695040888963407U;
    return (controls.seed >> 33) % count == 0;
}

static CUstream random_runnable(void) {
    CUstream chosen = NULL;
    unsigned seen = 0;
    for (CUstream stream = busy; stream; stream = stream->next_busy)
        if (can_run(stream) && one_in(++seen))
            chosen = stream;
    return chosen;
}

/* In bursts, so that one stream can get far ahead of another. */
void queue_run_at_random(void) {
    for (CUstream stream; one_in(3) && (stream = random_runnable());)
        do
            run_first(stream);
        while (can_run(stream) && !one_in(8));
}

bool queue_uses(struct range range) {
    if (health() != CUDA_SUCCESS)
        return false;
    for (CUstream stream = busy; stream; stream = stream->next_busy)
        for (const struct work *work = stream->first; work; work = work->next)
            if (ranges_overlap(work->to, range) || ranges_overlap(work->from, range))
                return true;
    return false;
}
