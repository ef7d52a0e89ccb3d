/* How many of a job's pages belong on which disk. Pure functions. */
#pragma once

#include <stdbool.h>

#include "common/paging.h"

struct spill_inputs {
    struct spill now;
    uint64_t bytes; /* that the job would take of the host if nothing were spilled */
    /* Pages that can leave, with those that have. */
    uint64_t state_pages, weight_pages, gradient_pages;
    /* What the job may hold in all: of the host, in bytes, and of each disk, in pages. */
    uint64_t room, comfortable_room;
    uint64_t tight; /* of `room`: what is taken only if the disks cannot help */
    uint64_t disk_room[MAX_DISKS];
    uint8_t order[MAX_DISKS]; /* its disks, the best first */
    bool all_out;             /* it wants no state in the host */
};

/* What the job takes of the host. */
uint64_t spill_cost(const struct spill_inputs *inputs, const struct spill *spill);

/* For a job that trains. One that fits the host stays there. One that does not is bound by the disk
 * anyway, so it takes only the comfortable room, and leaves the rest to jobs that would fit. If the
 * result costs more than `room`, nothing fits. With `adding`, no page that is out may move. */
struct spill spill_for_training(const struct spill_inputs *inputs, bool adding);

/* The least that frees this many bytes of the host, or else as many as can be freed. */
struct spill spill_to_free(const struct spill_inputs *inputs, uint64_t bytes, bool may_shelve);

/* Whether the goal differs from `now` by enough to move anything. */
bool spill_is_worthwhile(const struct spill *now, const struct spill *goal);

/* A part of the way, so that a job is never busy for long. */
struct spill spill_next(const struct spill *now, const struct spill *goal);
