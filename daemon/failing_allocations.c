/* Lets a test fail any one of gradd's own allocations: see fault_point(). Only a build with
 * -Dcrash_points=true links it, with the linker's --wrap. */
#include <errno.h>
#include <stddef.h>

#include "common/crash.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        return fault_point("allocation", ENOMEM) ? NULL : __real_##name arguments;                 \
    }

WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
WRAP(reallocarray, (void *old, size_t count, size_t size), (old, count, size))
WRAP(strdup, (const char *text), (text))
/* NOLINTEND(bugprone-reserved-identifier) */
