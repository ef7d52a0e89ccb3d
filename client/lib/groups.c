#include "client/lib/groups.h"

#include <stdlib.h>
#include <string.h>

#include "common/bounds.h"

enum { MAX_HYPERS = 16, MAX_HYPER_NAME = 31 };

struct group {
    Gradd__V1__Group message; /* first, so that a pointer to it is one to the group */
    Gradd__V1__Group__HyperEntry entries[MAX_HYPERS], *list[MAX_HYPERS];
    char names[MAX_HYPERS][MAX_HYPER_NAME + 1];
};

gradd_code groups_reach(struct groups *groups, uint32_t group, gradd_error *error) {
    if (group < groups->count)
        return GRADD_OK;
    if (group >= MAX_GROUPS)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "a job has at most %d parameter groups; merge those that are alike",
                    MAX_GROUPS);
    Gradd__V1__Group **list = reallocarray(groups->list, group + 1, sizeof(Gradd__V1__Group *));
    if (!list)
        return FAIL_NO_MEMORY(error);
    groups->list = list;
    while (groups->count <= group) {
        struct group *added = malloc(sizeof *added);
        if (!added)
            return FAIL_NO_MEMORY(error);
        gradd__v1__group__init(&added->message);
        added->message.hyper = added->list;
        list[groups->count++] = &added->message;
    }
    return GRADD_OK;
}

gradd_code groups_set(struct groups *groups, uint32_t group, const char *name, double value,
                      gradd_error *error) {
    TRY(groups_reach(groups, group, error));
    struct group *own = (struct group *)groups->list[group];
    size_t i = 0;
    while (i < own->message.n_hyper && strcmp(own->names[i], name) != 0)
        i++;
    if (i == own->message.n_hyper) {
        if (i == MAX_HYPERS || strlen(name) > MAX_HYPER_NAME)
            return FAIL(error, GRADD_INVALID_ARGUMENT,
                        "no rule has a hyperparameter \"%.64s\"; gradd.proto lists them", name);
        memcpy(own->names[i], name, strlen(name) + 1);
        gradd__v1__group__hyper_entry__init(own->list[i] = &own->entries[i]);
        own->entries[i].key = own->names[i];
        own->message.n_hyper++;
    }
    own->entries[i].value = value;
    return GRADD_OK;
}

void groups_free(struct groups *groups) {
    for (size_t i = 0; i < groups->count; i++)
        free(groups->list[i]);
    free(groups->list);
}
