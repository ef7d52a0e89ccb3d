/* What the headers of safetensors files say about a model. */
#pragma once

#include <jansson.h>

#include "common/error.h"

/* `path` is a file, or a folder of them. `model` is a new reference, as gradd_plan() takes it. */
gradd_code safetensors_describe(const char *path, json_t **model, gradd_error *error);
