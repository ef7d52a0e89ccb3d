/* `gradctl peers`, as in commands.h. */
#pragma once

#include "client/gradctl/commands.h"

gradd_code run_peers(gradd_client *client, char *const *operands, json_t **result,
                     gradd_error *error);
void show_peers(const json_t *report);
