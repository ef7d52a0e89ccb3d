/* Putting rows in order. Any thread. */
#pragma once

#include <stdatomic.h>

#include "daemon/runner/rows/rows.h"

/* Sorts by `first`, keeps the order of equal ones, and returns how many are distinct. `spare` has
 * room for as many. It raises `heartbeat` as it goes. */
uint64_t sort_rows(struct row *rows, uint64_t count, struct row *spare,
                   _Atomic uint64_t *heartbeat);
