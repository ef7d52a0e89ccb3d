/* Where a load takes the state that its rank holds: from one checkpoint, the base, as far as that
 * has it, and otherwise from the others of its set (set.h). Nothing here changes the job. The main
 * thread only. */
#pragma once

#include "daemon/runner/checkpoint/saved.h"
#include "daemon/runner/checkpoint/set.h"

struct supplier {
    struct saved saved;
    char path[PATH_MAX];
    enum { SUPPLIER_UNOPENED, SUPPLIER_OPEN, SUPPLIER_VERIFIED, SUPPLIER_UNUSABLE } state;
    struct range *taken; /* by tensor; null if it gives nothing */
    struct targets targets[DATA_FILES];
};

struct supply {
    struct supplier base;
    struct supplier *others; /* one for each of `set`, once the base has fallen short */
    struct set set;
    gradd_error damage; /* of the last that turned out unusable */
};

/* Opens the base; see saved_open(). Close it even after a failure. */
gradd_code supply_open(struct supply *out, struct device *device, const char *path,
                       gradd_error *error);
void supply_close(struct supply *supply);
#define AUTO_SUPPLY __attribute__((cleanup(supply_close)))

/* Whether that holding is there, and whole. The job needs no tensors yet. This and the next
 * need a verified base, and end their errors without a next step. */
gradd_code supply_check(struct supply *supply, struct holding holding, gradd_error *error);

/* What a job with another holding could count on: everything, or else what the base has. */
struct holding supply_extent(struct supply *supply);

/* Sets each supplier's targets, for a job that matches the base. */
gradd_code supply_plan(struct supply *supply, gradd_error *error);
