/* Reads the JSON that libgradd returns. */
#pragma once

#include "common/error.h"
#include "common/fields.h"

/* Takes over what one of libgradd's calls returned. */
static inline gradd_code parse(gradd_code code, char **text, json_t **result, gradd_error *error) {
    TRY(code);
    *result = json_loads(*text, 0, NULL);
    gradd_free(*text);
    return *result ? GRADD_OK : FAIL_NO_MEMORY(error);
}
