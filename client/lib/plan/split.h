/* Cutting layers into stages. A pure function. */
#pragma once

#include <stdint.h>

/* Cuts `count` layers, in order, into `stages` runs of at least one, so that the dearest run costs
 * least. `first` gets each run's first layer, and then `count`. No cost is negative. */
void split_evenly(const double *costs, uint32_t count, uint32_t stages, uint16_t *first);
