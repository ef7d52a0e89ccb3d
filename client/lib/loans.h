/* Seeing a job's state while part of it may be on disk. Private to libgradd. */
#pragma once

#include "client/lib/layout.h"
#include "common/paging.h"

/* Zero it at first. */
struct loans {
    bool movable;
    enum loan loan;
    bool complete; /* `runs` covers every declaration */
    struct spilled_run *runs;
    size_t run_count;
    /* The runs that are mapped over the state, one for each. */
    struct guarded_memory *overlays;
    size_t overlay_count;
};

/* Applies the answer to a Lend. */
gradd_code loans_take(gradd_job *job, const Gradd__V1__Lent *lent, gradd_error *error);

/* Comes before a step that does not hold the state. */
void loans_end(gradd_job *job);

/* What is mapped stays so, for whoever has retained the mapping. */
void loans_free(struct loans *loans);
