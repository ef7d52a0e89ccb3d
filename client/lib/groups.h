/* A job's hyperparameters, kept as the messages that each step sends. Private to libgradd. */
#pragma once

#include "common/wire.h"

/* Zero it first. */
struct groups {
    Gradd__V1__Group **list;
    size_t count;
    char **names; /* of the rule's hyperparameters */
    size_t name_count;
};

gradd_code groups_init(struct groups *groups, char *const *names, size_t count, gradd_error *error);

/* Makes sure that groups 0 to `group` exist. */
gradd_code groups_reach(struct groups *groups, uint32_t group, gradd_error *error);
gradd_code groups_set(struct groups *groups, uint32_t group, const char *name, double value,
                      gradd_error *error);
void groups_free(struct groups *groups);
