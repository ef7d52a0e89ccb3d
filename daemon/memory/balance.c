#include "daemon/memory/balance.h"

#include <math.h>

enum { SAMPLES = 4 };

/* A split costs pinned memory and copies that these times leave out, and a change stalls a step. */
#define LEAST_GAIN 1.1
/* Less will do to stay split, or noise would move state to and fro. */
#define LEAST_GAIN_TO_STAY 1.04
/* Below this, the copies' latency alone would eat any gain. */
#define SHORTEST_SPLIT 1e-3
/* What the CPU is given when its speed is not known yet. */
#define TRIAL_SHARE (1.0 / 32)

static double step_seconds(const struct balance *balance, double share) {
    return fmax(share * balance->gpu_whole, (1 - share) * balance->cpu_whole);
}

/* Of the two whole numbers of segments around the point where both would finish together. */
static double best_share(const struct balance *balance, double grain) {
    const double even = balance->gpu_whole / (balance->gpu_whole + balance->cpu_whole);
    const double more = fmin(fmax(1 - floor(even / grain) * grain, 0), 1);
    const double less = fmax(more - grain, 0);
    return step_seconds(balance, less) < step_seconds(balance, more) ? less : more;
}

static double next_share(const struct balance *balance, double grain) {
    if (balance->gpu_whole < SHORTEST_SPLIT || grain > 0.25)
        return 1;
    if (balance->cpu_whole == 0)
        return 1 - fmax(TRIAL_SHARE, grain);
    const double best = best_share(balance, grain);
    const double seconds = step_seconds(balance, best);
    if (balance->gpu_whole <= seconds * (balance->share < 1 ? LEAST_GAIN_TO_STAY : LEAST_GAIN))
        return 1;
    return step_seconds(balance, balance->share) <= seconds * LEAST_GAIN ? balance->share : best;
}

void balance_observe(struct balance *balance, double share, double grain, double gpu_seconds,
                     double cpu_seconds) {
    if (share != balance->sampled_share)
        balance->samples = 0;
    balance->sampled_share = share;
    balance->gpu_seconds = balance->samples ? fmin(balance->gpu_seconds, gpu_seconds) : gpu_seconds;
    balance->cpu_seconds = balance->samples ? fmin(balance->cpu_seconds, cpu_seconds) : cpu_seconds;
    if (++balance->samples < SAMPLES)
        return;
    balance->samples = 0;
    if (share > 0)
        balance->gpu_whole = balance->gpu_seconds / share;
    if (share < 1)
        balance->cpu_whole = balance->cpu_seconds / (1 - share);
    balance->share = next_share(balance, grain);
}
