/* `gradctl probe`. */
#pragma once

#include "client/gradctl/commands.h"

extern const struct command_option probe_options[];

gradd_code run_probe(gradd_client *client, char *const *operands, json_t **result,
                     gradd_error *error);
void show_probe(const json_t *report);
