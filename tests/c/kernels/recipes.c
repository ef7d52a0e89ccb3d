#include "tests/c/kernels/recipes.h"

#include <stdio.h>
#include <string.h>

/* Large enough that decaying before the update and after it differ by far more than rounding. */
// clang-format off
#define LR {"lr", 0.1}
#define DECAY {"weight_decay", 0.1}
// clang-format on

const struct recipe recipes[] = {
    {.rule = "adamw"},
    {"adamw", {LR}},
    {"adamw", {LR, DECAY}},
    {"adamw", {LR, {"weight_decay", 0}}},
    {"adamw", {LR, DECAY, {"beta1", 0.3}}},
    {"adamw", {LR, DECAY, {"beta1", 0}}},
    {"adamw", {LR, DECAY, {"beta2", 0.5}}},
    {"adamw", {LR, DECAY, {"beta2", 0}}},
    {"adamw", {LR, DECAY, {"eps", 0.1}}},
    {"adamw", {LR, DECAY, {"beta2", 0.5}, {"amsgrad", 1}}},
    {"adamw", {LR, DECAY, {"maximize", 1}}},

    {.rule = "adam"},
    {"adam", {LR}},
    {"adam", {LR, DECAY}},
    {"adam", {LR, DECAY, {"beta1", 0.3}}},
    {"adam", {LR, DECAY, {"beta2", 0.5}}},
    {"adam", {LR, DECAY, {"eps", 0.1}}},
    {"adam", {LR, DECAY, {"beta2", 0.5}, {"amsgrad", 1}}},
    {"adam", {LR, DECAY, {"maximize", 1}}},
    {"adam", {LR, DECAY, {"decoupled_weight_decay", 1}}},
    {"adam", {LR, DECAY, {"amsgrad", 1}, {"decoupled_weight_decay", 1}, {"maximize", 1}}},

    {.rule = "sgd"},
    {"sgd", {LR}},
    {"sgd", {LR, DECAY}},
    {"sgd", {LR, DECAY, {"maximize", 1}}},
    {"sgd", {LR, {"dampening", 0.3}, DECAY}}, /* dampening means nothing without momentum */
    {"sgd", {LR, DECAY, {"momentum", 0.9}}},
    {"sgd", {LR, DECAY, {"momentum", 0.9}, {"dampening", 0.3}}},
    {"sgd", {LR, DECAY, {"momentum", 0.9}, {"nesterov", 1}}},
    {"sgd", {LR, DECAY, {"momentum", 0.9}, {"nesterov", 1}, {"maximize", 1}}},

    {.rule = "adagrad"},
    {"adagrad", {LR}},
    {"adagrad", {LR, DECAY}},
    {"adagrad", {LR, DECAY, {"lr_decay", 0.2}}},
    {"adagrad", {LR, DECAY, {"initial_accumulator_value", 0.5}}},
    {"adagrad", {LR, DECAY, {"eps", 0.1}}},
    {"adagrad", {LR, DECAY, {"maximize", 1}}},

    {.rule = "lion"},
    {"lion", {LR}},
    {"lion", {LR, DECAY}},
    {"lion", {LR, DECAY, {"beta1", 0.3}}},
    {"lion", {LR, DECAY, {"beta2", 0.5}}},
    {"lion", {LR, DECAY, {"maximize", 1}}},

    {.rule = "sparse_adam"},
    {"sparse_adam", {LR}},
    {"sparse_adam", {LR, {"beta1", 0.3}}},
    {"sparse_adam", {LR, {"beta2", 0.5}}},
    {"sparse_adam", {LR, {"eps", 0.1}}},
    {"sparse_adam", {LR, {"maximize", 1}}},

    {"muon", {LR, {"adamw", 1}}},
    {"muon", {{"adamw", 1}, LR}},
    {"muon", {{"adamw", 1}, LR, {"weight_decay", 0.5}}},
    {"muon", {{"adamw", 1}, LR, {"momentum", 0.3}}},
    {"muon", {{"adamw", 1}, LR, {"beta2", 0.5}}},
    {"muon", {{"adamw", 1}, LR, {"eps", 0.1}}},
    {0},
};

const struct recipe full_recipes[] = {
    {"adamw", {LR, DECAY, {"amsgrad", 1}}},
    {"adam", {LR, DECAY, {"amsgrad", 1}}},
    {"sgd", {LR, DECAY, {"momentum", 0.9}}},
    {"adagrad", {LR, DECAY}},
    {"lion", {LR, DECAY}},
    {"sparse_adam", {LR}},
    {"muon", {LR, {"adamw", 1}}},
    {0},
};

size_t recipe_length(const struct recipe *recipe) {
    size_t length = 0;
    while (recipe->settings[length].name)
        length++;
    return length;
}

double recipe_value(const struct recipe *recipe, const char *name, double fallback) {
    for (const struct setting *setting = recipe->settings; setting->name; setting++)
        if (strcmp(setting->name, name) == 0)
            return setting->value;
    return fallback;
}

struct hypers recipe_hypers(const struct recipe *recipe) {
    const struct hyper_spec *specs = rule_find(recipe->rule)->hypers;
    struct hypers hypers = {0};
    for (size_t i = 0; specs[i].name; i++)
        hypers.value[i] = recipe_value(recipe, specs[i].name, specs[i].fallback);
    return hypers;
}

const char *recipe_label(const struct recipe *recipe) {
    static char label[256];
    size_t used = (size_t)snprintf(label, sizeof label, "%s", recipe->rule);
    for (const struct setting *s = recipe->settings; s->name && used < sizeof label; s++)
        used += (size_t)snprintf(label + used, sizeof label - used, ",%s=%g", s->name, s->value);
    return label;
}
