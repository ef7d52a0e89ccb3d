/* gpu_cpu_load_balance = "auto": finds by measurement the share of the update at which the GPU and
 * the CPU finish together. No I/O; one thread at a time. */
#pragma once

#include <stdint.h>

/* Start from BALANCE_START. */
struct balance {
    double share;                /* the answer so far */
    double gpu_whole, cpu_whole; /* seconds that each would take for everything; 0 if unknown */
    /* The quickest of the last few updates, all of which ran at `sampled_share`. */
    double sampled_share, gpu_seconds, cpu_seconds;
    uint32_t samples;
};

#define BALANCE_START ((struct balance){.share = 1})

/* Takes in an update of which the GPU did `share`. `grain` is the share of one whole segment. */
void balance_observe(struct balance *balance, double share, double grain, double gpu_seconds,
                     double cpu_seconds);
