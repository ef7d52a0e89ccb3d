#include "client/lib/groups.h"

#include <stdlib.h>
#include <string.h>

#include "common/bounds.h"
#include "common/text.h"

enum { MAX_HYPERS = 32 };

struct group {
    Gradd__V1__Group message; /* first, so that a pointer to it is one to the group */
    Gradd__V1__Group__HyperEntry entries[MAX_HYPERS], *list[MAX_HYPERS];
};

gradd_code groups_init(struct groups *groups, char *const *names, size_t count,
                       gradd_error *error) {
    if (count > MAX_HYPERS)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "the rule has too many hyperparameters; upgrade libgradd");
    groups->names = calloc(count + 1, sizeof(char *));
    if (!groups->names)
        return FAIL_NO_MEMORY(error);
    for (; groups->name_count < count; groups->name_count++) {
        groups->names[groups->name_count] = strdup(names[groups->name_count]);
        if (!groups->names[groups->name_count])
            return FAIL_NO_MEMORY(error);
    }
    return GRADD_OK;
}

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

static gradd_code find_name(const struct groups *groups, const char *name, char **out,
                            gradd_error *error) {
    for (size_t i = 0; i < groups->name_count; i++) {
        *out = groups->names[i];
        if (strcmp(*out, name) == 0)
            return GRADD_OK;
    }
    char known[256] = "";
    for (size_t i = 0; i < groups->name_count; i++)
        text_list_add(known, sizeof known, groups->names[i]);
    return FAIL(error, GRADD_INVALID_ARGUMENT,
                "the job's rule has no hyperparameter \"%.64s\"; it has %s", name, known);
}

gradd_code groups_set(struct groups *groups, uint32_t group, const char *name, double value,
                      gradd_error *error) {
    char *key;
    TRY(find_name(groups, name, &key, error));
    TRY(groups_reach(groups, group, error));
    struct group *own = (struct group *)groups->list[group];
    size_t i = 0;
    while (i < own->message.n_hyper && own->entries[i].key != key)
        i++;
    if (i == own->message.n_hyper) {
        gradd__v1__group__hyper_entry__init(own->list[i] = &own->entries[i]);
        own->entries[i].key = key;
        own->message.n_hyper++;
    }
    own->entries[i].value = value;
    return GRADD_OK;
}

void groups_free(struct groups *groups) {
    for (size_t i = 0; i < groups->count; i++)
        free(groups->list[i]);
    free(groups->list);
    for (size_t i = 0; i < groups->name_count; i++)
        free(groups->names[i]);
    free(groups->names);
}
