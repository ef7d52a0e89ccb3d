#include "daemon/runner/team/speed.h"

#include <math.h>

#include "common/util.h"

/* Each worker's arrays are larger than its own caches. The best of several passes is what the
 * machine can do, whatever else it is doing just now. */
enum { PER_WORKER = 1 << 19, MOST = 1 << 22, GRAIN = 1 << 15, PASSES = 12 };
enum { ARRAYS = 2 + RULE_MAX_SLOTS, STAGGER = 9 * 1024 };

struct trial {
    const struct rule *rule;
    enum isa isa;
    struct coefficients coefficients;
    float *arrays[ARRAYS];
};

static void update_some(void *context, uint64_t begin, uint64_t end) {
    const struct trial *trial = context;
    struct update update = {
        .weights = trial->arrays[0] + begin,
        .gradient = {.values = trial->arrays[1] + begin, .unscale = 1},
        .factor = 1,
        .coefficients = trial->coefficients,
    };
    for (unsigned slot = 0; slot < RULE_MAX_SLOTS; slot++)
        update.slots[slot] = trial->arrays[2 + slot] + begin;
    kernel_update(trial->isa, trial->rule, &update, end - begin);
}

double update_speed(const struct rule *rule, enum isa isa, struct workers *workers) {
    const uint64_t elements = min_u64((uint64_t)workers->count * PER_WORKER, MOST);
    AUTO_FREE float *scratch = calloc(ARRAYS * (elements + STAGGER), sizeof(float));
    if (!scratch)
        return 0;
    struct hypers hypers = {0};
    for (size_t i = 0; rule->hypers[i].name; i++)
        hypers.value[i] = rule->hypers[i].fallback;
    struct trial trial = {rule, isa, .coefficients = rule_prepare(rule, &hypers, 1)};
    for (unsigned i = 0; i < ARRAYS; i++)
        trial.arrays[i] = scratch + i * (elements + STAGGER);
    for (uint64_t i = 0; i < elements; i++)
        trial.arrays[1][i] = 1;
    double best = INFINITY;
    for (unsigned pass = 0; pass < PASSES; pass++) {
        const double started = monotonic_seconds();
        workers_run(workers, elements, GRAIN, update_some, &trial);
        best = fmin(best, monotonic_seconds() - started);
    }
    return (double)elements / best;
}
