#include "client/lib/threads.h"

#include <pthread.h>

#include "common/util.h"

/* Starting a thread costs about as much as a fifth of this. */
enum { ELEMENTS_PER_THREAD = 1 << 19 };

struct helper {
    void (*work)(void *context, unsigned share);
    void *context;
    pthread_t thread;
    unsigned share;
    bool started;
};

unsigned threads_for(uint64_t elements, uint64_t allowed) {
    return (unsigned)max_u64(
        1, min_u64(min_u64(allowed, MOST_THREADS), elements / ELEMENTS_PER_THREAD));
}

static void *help(void *argument) {
    const struct helper *helper = argument;
    helper->work(helper->context, helper->share);
    return NULL;
}

void threads_run(unsigned threads, void (*work)(void *context, unsigned share), void *context) {
    struct helper helpers[MOST_THREADS];
    for (unsigned i = 0; i < threads; i++) {
        helpers[i] = (struct helper){work, context, .share = i};
        helpers[i].started = i && !pthread_create(&helpers[i].thread, NULL, help, &helpers[i]);
    }
    for (unsigned i = 0; i < threads; i++) {
        if (helpers[i].started)
            pthread_join(helpers[i].thread, NULL);
        else
            work(context, i);
    }
}

gradd_code threads_isa(enum isa *out, gradd_error *error) {
    enum isa cap = ISA_COUNT - 1;
    const char *name = getenv("GRADD_ISA");
    if (name && *name && !isa_parse(name, &cap))
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "GRADD_ISA must be scalar, neon, avx2 or avx512, not \"%s\"", name);
    *out = isa_best(cap);
    return GRADD_OK;
}
