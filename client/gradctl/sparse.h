/* `gradctl sparse` and `gradctl threshold`, as parts of a struct command. */
#pragma once

#include "client/gradctl/commands.h"

gradd_code run_sparse(gradd_client *client, char *const *operands, json_t **result,
                      gradd_error *error);
void show_sparse(const json_t *report);

const char *check_threshold(const char *value);
gradd_code run_threshold(gradd_client *client, char *const *operands, json_t **result,
                         gradd_error *error);
void show_threshold(const json_t *result);
