/* What a pass must visit of a gradient that came as rows, and its values there. Any thread.
 *
 * Elements are counted from the start of their piece, as in work.h. */
#pragma once

#include "daemon/runner/cpu_pass.h"

enum reach {
    REACH_ROWS,   /* the blocks that the rows touch */
    REACH_WINDOW, /* also those in which the accumulator may hold something */
    REACH_ALL,
    REACH_CHUNKS, /* everything, a whole chunk at a time */
};

/* Whether an update moves the elements that have no gradient too, as momentum does. */
bool rows_coast(const struct work *work, const struct part *part);

enum reach rows_reach(const struct work *work, const struct part *part, enum pass_kind kind);

/* It starts on a block of state, and lies within one chunk. */
struct stretch {
    uint64_t first, count;
    bool is_gap; /* no row touches it */
};

struct walk {
    const struct rows *rows;
    enum dtype dtype;
    enum reach reach;
    const uint64_t *gaps;   /* a bit for each block that is visited without a row; null for all */
    uint64_t origin;        /* of the piece, in its tensor */
    uint64_t at, end;       /* what is left, in the tensor */
    const struct row *next; /* no row before it reaches into the last stretch, or a later one */
};

/* Over elements [first, first + count) of a piece, which start a chunk. */
struct walk walk_begin(const struct piece *piece, enum reach reach, uint64_t first, uint64_t count);

/* False at the end. */
bool walk_next(struct walk *walk, struct stretch *out);

/* The gradient of the last stretch: repeated rows are added in fp32, in the client's order. */
void walk_sum(const struct walk *walk, enum isa isa, struct stretch stretch, float *out);

/* What holds all of the stretches of a walk that has not moved yet. */
struct stretch walk_extent(const struct walk *walk);

/* A chunk of ABSENT_GRADIENT: the values of any gap. */
extern const float absent_chunk[CHUNK_ELEMENTS];

/* Points a copy of a whole piece's `update` at one stretch, whose `values` are in fp32. */
void aim_update(struct update *update, const struct update *whole, struct stretch stretch,
                const float *values);
