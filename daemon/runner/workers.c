#include "daemon/runner/workers.h"

#include <string.h>

static void claim_pieces(struct workers *workers) {
    for (;;) {
        const uint64_t begin = atomic_fetch_add(&workers->control->cursor, workers->grain);
        if (begin >= workers->total)
            return;
        workers->work(workers->context, begin, min_u64(begin + workers->grain, workers->total));
        atomic_fetch_add_explicit(&workers->control->heartbeat, 1, memory_order_relaxed);
    }
}

static void *worker_main(void *argument) {
    struct workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    for (;;) {
        while (!workers->invitations)
            pthread_cond_wait(&workers->wake, &workers->lock);
        workers->invitations--;
        workers->busy++;
        pthread_mutex_unlock(&workers->lock);
        claim_pieces(workers);
        pthread_mutex_lock(&workers->lock);
        if (--workers->busy == 0)
            pthread_cond_signal(&workers->idle);
    }
    return NULL;
}

gradd_code workers_start(struct workers *workers, unsigned count, struct job_control *control,
                         gradd_error *error) {
    *workers = (struct workers){
        .count = 1,
        .control = control,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .wake = PTHREAD_COND_INITIALIZER,
        .idle = PTHREAD_COND_INITIALIZER,
    };
    for (; workers->count < count; workers->count++) {
        pthread_t thread;
        const int failure = pthread_create(&thread, NULL, worker_main, workers);
        if (failure)
            return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                        "cannot start %u threads: %s; give gradd a lower --threads", count,
                        strerror(failure));
        pthread_detach(thread);
    }
    return GRADD_OK;
}

void workers_run(struct workers *workers, uint64_t total, uint64_t grain, work_function *work,
                 void *context) {
    const uint64_t threads = min_u64(workers->count, divide_up(total, grain));
    pthread_mutex_lock(&workers->lock);
    workers->work = work;
    workers->context = context;
    workers->total = total;
    workers->grain = grain;
    atomic_store(&workers->control->cursor, 0);
    workers->invitations = threads > 1 ? (unsigned)threads - 1 : 0;
    pthread_mutex_unlock(&workers->lock);
    if (threads > 1)
        pthread_cond_broadcast(&workers->wake);

    claim_pieces(workers);

    pthread_mutex_lock(&workers->lock);
    workers->invitations = 0; /* nobody waits for a thread that has not woken yet */
    while (workers->busy)
        pthread_cond_wait(&workers->idle, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
}
