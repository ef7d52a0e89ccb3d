/* The candidates that a request leaves open. Any thread. */
#pragma once

#include "client/lib/plan/candidate.h"

enum { MAX_LAYOUTS = 128, MAX_CHOICES = 16 };

struct layouts {
    uint32_t count;
    struct layout all[MAX_LAYOUTS];
};

/* The unsplit one, if it is allowed, comes first. */
gradd_code layouts_list(const struct request *request, struct layouts *out, gradd_error *error);

/* The plainest comes first. */
struct options {
    uint32_t count;
    double all[MAX_CHOICES];
};

/* There may be none. */
struct options options_list(const struct request *request, const struct layout *layout,
                            enum dimension dimension);
