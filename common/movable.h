/* Which of a job's pages can leave its regions. gradd counts them, and the runner moves them. Any
 * thread. */
#pragma once

#include "common/job_memory.h"

/* An extent's records, which lie `stride` bytes apart. */
struct extent_records {
    const struct extent *extent;
    const struct tensor_record *first;
    size_t stride;
};

typedef void run_visitor(void *context, uint64_t first_page, uint64_t end_page);

/* Counts the region's pages that hold nothing but arrays in use, so that each one that leaves frees
 * a whole page of what the job is charged. `visit`, if it is not null, sees them in order. A GPU's
 * pool has its own way to move state, so its extents have none. */
uint64_t movable_pages(struct extent_records records, enum region region, run_visitor *visit,
                       void *context);
