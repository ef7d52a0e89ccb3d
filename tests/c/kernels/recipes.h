/* Rules with hyperparameters given by name, as a client gives them. */
#pragma once

#include "kernels/rule.h"

enum { RECIPE_MAX_SETTINGS = 6 };

struct setting {
    const char *name;
    double value;
};

struct recipe {
    const char *rule;
    struct setting settings[RECIPE_MAX_SETTINGS + 1]; /* ends at a null name */
};

/* Every rule with every option. An entry is there for the sake of its last setting, which must
 * change the result. Ends at a null rule. */
extern const struct recipe recipes[];

/* One entry per rule, with all of its state in use, for tests that sweep over something else. */
extern const struct recipe full_recipes[];

size_t recipe_length(const struct recipe *recipe);
double recipe_value(const struct recipe *recipe, const char *name, double fallback);

/* The rule's defaults, overridden by the recipe. */
struct hypers recipe_hypers(const struct recipe *recipe);

/* Such as "adam,lr=0.1". Valid until the next call. */
const char *recipe_label(const struct recipe *recipe);
