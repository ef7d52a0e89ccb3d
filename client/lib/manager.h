/* What a handle knows of its sparse manager. Private to libgradd. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Zero it at first. The objects are made on first use, and only for the rule "none". */
struct manager {
    bool alone;         /* the rule is "none" */
    json_t *numbers;    /* of the tensors, by name */
    json_t *declaring;  /* the name of the last that was asked for, which may have been refused */
    json_t *thresholds; /* by name, of parameters that have yet to be declared */
    json_t *inherited;  /* the parameters that a resumed job came with */
    void *payload;      /* a streaming job's copy of the last result */
};

void manager_free(struct manager *manager);
