#include "daemon/job_rule.h"

#include <string.h>

static unsigned no_slots(const double *hyper) {
    (void)hyper;
    return 0;
}

static const struct rule none = {.name = "none", .slots_needed = no_slots};

const struct rule *job_rule_find(const char *name) {
    return strcmp(name, none.name) == 0 ? &none : rule_find(name);
}

bool rule_is_none(const struct rule *rule) { return rule == &none; }
