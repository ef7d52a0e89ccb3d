/* How a job tells a caller that its request is done. The loop's thread only. */
#pragma once

#include "common/error.h"

/* The caller owns it, and keeps it until `done` is called: once, and never from within the function
 * that it was passed to. `error` is null on success. `data` is valid during the call. */
struct waiter {
    void (*done)(struct waiter *waiter, const gradd_error *error, const void *data, size_t size);
    struct waiter *next;
};
