#include "daemon/runner/team/speed.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/machine.h"
#include "common/util.h"

/* Each worker's arrays are larger than its own caches. The best of several passes leaves out
 * interruptions. */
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

static double update_rate(const struct rule *rule, enum isa isa, struct workers *workers) {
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

static uint64_t kind_of(enum isa isa, const struct workers *workers) {
    char model[PATH_MAX] = "";
    if (!machine_find_line("/proc/cpuinfo", "model name", model))
        machine_find_line("/proc/cpuinfo", "CPU part", model); /* which is all that Arm tells */
    return XXH3_64bits_withSeed(model, strlen(model), (uint64_t)isa << 32 | workers->count);
}

struct speed speed_try(const struct rule *rule, enum isa isa, struct workers *workers) {
    return (struct speed){update_rate(rule, isa, workers), kind_of(isa, workers)};
}

/* A neighbour on a core's other hardware thread can halve a whole trial, and shards last far longer
 * than neighbours. So the best of its kind stands for a runner, unless it falls well below that. */
static double lasting_rate(const struct speed *all, uint32_t count, uint32_t which) {
    double best = 0;
    for (uint32_t i = 0; i < count; i++)
        if (all[i].kind == all[which].kind)
            best = fmax(best, all[i].rate);
    return all[which].rate < best / 3 ? all[which].rate : best;
}

/* A measurement is noisy, so runners that are about as fast as the fastest count as equal. And none
 * gets much less than the rest, whose memory would have to make up for it. */
double speed_weight(const struct speed *all, uint32_t count, uint32_t which) {
    double fastest = 0;
    for (uint32_t i = 0; i < count; i++)
        fastest = fmax(fastest, all[i].rate);
    const double share = fastest > 0 ? lasting_rate(all, count, which) / fastest : 1;
    return share < 2.0 / 3 ? fmax(share, 0.25) : 1;
}
