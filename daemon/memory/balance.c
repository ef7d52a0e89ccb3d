#include "daemon/memory/balance.h"

#include <math.h>

enum { SAMPLES = 4 };

/* A split costs pinned memory and copies that these times leave out, and a change stalls a step. */
#define LEAST_GAIN 1.1
/* Below this, the copies' latency alone would eat any gain. */
#define SHORTEST_SPLIT 1e-3
/* What the CPU is given when its speed is not known yet. */
#define TRIAL_SHARE (1.0 / 32)

static double step_seconds(const struct balance *balance, double share) {
    return fmax(share * balance->gpu_whole, (1 - share) * balance->cpu_whole);
}

static double next_share(const struct balance *balance, double grain) {
    if (balance->gpu_whole < SHORTEST_SPLIT || grain > 0.25)
        return 1;
    if (balance->cpu_whole == 0)
        return 1 - fmax(TRIAL_SHARE, grain);
    const double even = balance->cpu_whole / (balance->gpu_whole + balance->cpu_whole);
    const double best = step_seconds(balance, even) * LEAST_GAIN;
    if (step_seconds(balance, 1) <= best)
        return 1;
    return step_seconds(balance, balance->share) <= best ? balance->share : even;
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
