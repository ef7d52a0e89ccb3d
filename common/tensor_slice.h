/* Where a tensor stands in a model that the ranks have split among them (docs/parallel.md). As
 * Slice in gradd.proto. */
#pragma once

#include <stdint.h>

struct tensor_slice {
    uint32_t number;  /* the same on every rank that holds it */
    uint32_t circle;  /* the ranks that sum its gradients; 0 if there is nothing to exchange */
    uint32_t holders; /* how many those are */
    uint32_t divisor; /* of this rank's gradient in that sum */
};
