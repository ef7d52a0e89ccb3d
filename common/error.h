/* The one error type, gradd_error, is the public header's. Any thread. */
#pragma once

#include <gradd.h>

/* Fills `error`, if it is not null. The message is made printable and cut to fit, so it may quote
 * anything that a user sent, and `error->message` itself. */
void error_set(gradd_error *error, gradd_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* `return FAIL(error, code, ...)`. A macro so that analysers see the code; it evaluates it twice.
 */
#define FAIL(error, code, ...) (error_set((error), (code), __VA_ARGS__), (code))

#define FAIL_NO_MEMORY(error)                                                                      \
    FAIL((error), GRADD_RESOURCE_EXHAUSTED, "out of memory; free some and try again")

/* Returns from the caller if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const gradd_code try_code = (call);                                                        \
        if (try_code != GRADD_OK)                                                                  \
            return try_code;                                                                       \
    } while (0)
