/* gradctl's commands. */
#pragma once

#include <jansson.h>

#include "common/error.h"

struct command {
    const char *name;
    const char *operands; /* a word for each argument, for the help; null if it takes none */
    const char *help;
    bool needs_daemon;
    /* Yields what --json prints. `client` is null unless the command needs the daemon. */
    gradd_code (*run)(gradd_client *client, char *const *operands, json_t **result,
                      gradd_error *error);
    /* Prints the result for a person; if null, it is always printed as JSON. */
    void (*show)(const json_t *result);
    /* Optional: null, or what is wrong with the last argument. */
    const char *(*check)(const char *last);
};

/* Ends at a null name. */
extern const struct command commands[];
