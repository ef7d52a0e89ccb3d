#include "kernels/rule.h"

#include <string.h>

#include "kernels/rules/list.h"

#define ROW(name, body) &name##_rule,
static const struct rule *const rules[] = {FOR_EACH_RULE(ROW) NULL};

const struct rule *rule_at(size_t index) {
    return index < sizeof rules / sizeof(const struct rule *) ? rules[index] : NULL;
}

const struct rule *rule_find(const char *name) {
    for (size_t i = 0; rules[i]; i++)
        if (strcmp(rules[i]->name, name) == 0)
            return rules[i];
    return NULL;
}

size_t rule_index(const struct rule *rule) {
    size_t index = 0;
    while (rules[index] && rules[index] != rule)
        index++;
    return index;
}

struct coefficients rule_prepare(const struct rule *rule, const struct hypers *hypers,
                                 uint64_t step) {
    struct coefficients out = {.slots = rule->slots_needed(hypers->value),
                               .squares = rule->squares};
    rule->prepare(hypers->value, step, &out);
    return out;
}
