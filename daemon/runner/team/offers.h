/* How members agree on the gradients that leave before the step (early.h), without waiting for each
 * other. A member makes an OFFER of some tensors, and may replace or withdraw it. Once every member
 * has one, the coordinator calls a ROUND of the tensors that are in them all, which spends them.
 *
 * A member whose offer stands does nothing else, so a round never waits for one that is busy. The
 * functions are the coordinator's. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/bounds.h"

struct offer {
    uint64_t epoch;
    uint64_t step;
    uint32_t rounds; /* that it has had in this epoch; an offer that crosses a round is void */
    uint32_t tensor_count;
    float unscale;
    /* It is in its step: it offers every tensor, for every round until that meeting is over. */
    uint32_t final;
    uint8_t tensors[]; /* a bit for each, unless it is final */
};

/* A round is each member's `unscale`, and then a bit for each tensor. */
static inline size_t tensor_bits_size(uint32_t tensor_count) {
    return ((size_t)tensor_count + 7) / 8;
}

static inline size_t round_size(uint32_t members, uint32_t tensor_count) {
    return members * sizeof(float) + tensor_bits_size(tensor_count);
}

/* Zero it at first, and withdraw every offer at last. */
struct offers {
    struct offer *of[MAX_RANKS];
    uint32_t rounds;
};

/* Ignores one that is void or makes no sense. */
void offers_take(struct offers *offers, uint32_t rank, const void *data, size_t size);
void offers_withdraw(struct offers *offers, uint32_t rank);

/* The next round of these members, which the caller frees; or null if there is none yet. */
void *offers_match(struct offers *offers, const uint32_t *ranks, uint32_t count, size_t *size);
