/* What every call does first and last, and how the process fails. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/sim/parts.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialised, forked;
static CUresult sticky;

static void mark_forked(void) { forked = true; }

void mark_initialised(void) {
    initialised = true;
    pthread_atfork(NULL, NULL, mark_forked);
}

static bool wants(unsigned needs, enum needs need) { return (needs & need) == need; }

static CUresult admit(const char *symbol, unsigned needs) {
    REQUIRE(initialised || !wants(needs, NEEDS_INIT), CUDA_ERROR_NOT_INITIALIZED);
    REQUIRE(!wants(needs, NEEDS_CONTEXT) || context_current(), CUDA_ERROR_INVALID_CONTEXT);
    if (wants(needs, NEEDS_HEALTH))
        PROPAGATE(sticky);
    const CUresult ordered = ordered_failure(symbol);
    if (sticky == CUDA_SUCCESS && error_is_sticky(ordered))
        sticky = ordered;
    return ordered;
}

CUresult call_begin(const char *symbol, unsigned needs) {
    /* Before the lock, which a thread of the parent may have held. */
    REQUIRE(!forked, CUDA_ERROR_NOT_INITIALIZED);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, controls_read);
    pthread_mutex_lock(&lock);
    const CUresult result = admit(symbol, needs);
    if (result != CUDA_SUCCESS)
        pthread_mutex_unlock(&lock);
    return result;
}

void call_end(const CUresult *begun) {
    if (*begun != CUDA_SUCCESS)
        return;
    if (controls.seeded)
        queue_run_at_random();
    pthread_mutex_unlock(&lock);
}

CUresult health(void) { return sticky; }

CUresult fault(CUresult result, const char *format, ...) {
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "simulated driver: %s\n", reason);
    sticky = result;
    return result;
}

void die(const char *reason) {
    (void)fprintf(stderr, "simulated driver: %s\n", reason);
    abort();
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        die("the host is out of memory");
    return memory;
}
