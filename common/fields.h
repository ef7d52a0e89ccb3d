/* Reads JSON that gradd has written. A field that is missing is empty, or 0. Any thread. */
#pragma once

#include <jansson.h>

#include "common/text.h"

static inline const char *text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline long long count_of(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline double number_of(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static inline struct short_text bytes_of(const json_t *object, const char *key) {
    return text_bytes((uint64_t)count_of(object, key));
}
