/* gradctl plan. See commands.h. */
#pragma once

#include "client/gradctl/commands.h"

extern const struct command_option plan_options[];

gradd_code run_plan(gradd_client *client, char *const *operands, json_t **result,
                    gradd_error *error);
void show_plan(const json_t *plan);
