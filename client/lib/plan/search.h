/* Trying every candidate. Any thread. */
#pragma once

#include "client/lib/plan/space.h"

/* A candidate with a null layout is none. */
struct outcome {
    struct layouts layouts;
    struct candidate best;
    struct candidate rivals[DIMENSIONS]; /* the best of those that differ from it in that */
    struct candidate leanest;            /* of those that do not fit */
};

/* Succeeds even if nothing fits. */
gradd_code search(const struct request *request, struct outcome *out, gradd_error *error);

/* Predicts everything for a candidate whose choices and layout are set. */
void predict(const struct request *request, struct candidate *candidate);
