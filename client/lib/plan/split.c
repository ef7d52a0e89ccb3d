#include "client/lib/plan/split.h"

#include <stdbool.h>

/* Fills each run up to `most`, but leaves a layer for each later one. */
static bool fill(const double *costs, uint32_t count, uint32_t stages, double most,
                 uint16_t *first) {
    uint32_t layer = 0;
    for (uint32_t stage = 0; stage < stages; stage++) {
        first[stage] = (uint16_t)layer;
        const uint32_t end = count - (stages - 1 - stage);
        for (double sum = 0; layer < end && sum + costs[layer] <= most; layer++)
            sum += costs[layer];
        if (layer == first[stage])
            return false;
    }
    first[stages] = (uint16_t)count;
    return layer == count;
}

void split_evenly(const double *costs, uint32_t count, uint32_t stages, uint16_t *first) {
    double too_little = 0;
    double enough = 0;
    for (uint32_t i = 0; i < count; i++)
        enough += costs[i];
    for (int round = 0; round < 60; round++) {
        const double middle = (too_little + enough) / 2;
        *(fill(costs, count, stages, middle, first) ? &enough : &too_little) = middle;
    }
    fill(costs, count, stages, enough, first);
}
