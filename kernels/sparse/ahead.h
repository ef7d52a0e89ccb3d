/* Keeps memory busy while a chunk is worked on. Private to kernels/sparse/.
 *
 * A chunk goes through several loops, of which only the first reads memory. If only that one
 * prefetched, memory and arithmetic would take turns. So every stage asks for a little of what the
 * next chunk will read, and the first makes up for whatever the others left. */
#pragma once

#include "kernels/sparse/sparse.h"

/* The unit of fetching is this many elements: a cache line of floats. */
enum { LINE_ELEMENTS = 16 };
/* As many lines of two arrays as a core can ask for without waiting, and how far ahead reading
 * stays. */
enum { BURST_LINES = 10, LEAD_LINES = 32 };

/* Addresses are integers, because they run past their arrays. */
struct ahead {
    uintptr_t gradient, residual; /* the next to fetch, or 0 */
    size_t gradient_line;         /* in bytes */
    ptrdiff_t lead;               /* lines that were fetched and not yet read */
};

/* The first lines come no sooner for being asked for, so it starts after them. */
static inline struct ahead ahead_of(const struct sparse_source *source) {
    const size_t line = LINE_ELEMENTS * dtype_size(source->gradient.dtype);
    const uintptr_t gradient = (uintptr_t)source->gradient.values;
    const uintptr_t residual = (uintptr_t)source->residual;
    return (struct ahead){gradient ? gradient + BURST_LINES * line : 0,
                          residual ? residual + sizeof(float) * BURST_LINES * LINE_ELEMENTS : 0,
                          line, BURST_LINES};
}

/* Call it before reading `count` more elements. */
static inline void about_to_read(struct ahead *ahead, size_t count) {
    ahead->lead -= (ptrdiff_t)(count / LINE_ELEMENTS);
}

/* The lines that a loop of `turns` turns fetches in each: `usual`, unless it is the one that must
 * make up, to keep the lead. */
static inline size_t pace_of(const struct ahead *ahead, size_t turns, size_t usual) {
    const size_t lacking = ahead->lead < LEAD_LINES ? (size_t)(LEAD_LINES - ahead->lead) : 0;
    return lacking > turns * usual && turns ? (lacking + turns - 1) / turns : usual;
}

/* A zeroed `ahead` fetches nothing. */
static inline __attribute__((always_inline)) void fetch(struct ahead *ahead, size_t lines) {
    /* NOLINTBEGIN(performance-no-int-to-ptr) */
    if (ahead->gradient)
        for (size_t i = 0; i < lines; i++, ahead->gradient += ahead->gradient_line)
            __builtin_prefetch((const void *)ahead->gradient);
    if (ahead->residual)
        for (size_t i = 0; i < lines; i++, ahead->residual += sizeof(float) * LINE_ELEMENTS)
            __builtin_prefetch((const void *)ahead->residual);
    /* NOLINTEND(performance-no-int-to-ptr) */
    ahead->lead += (ptrdiff_t)lines;
}

/* For loops whose length depends on the data: they must not run on beyond the next chunk. */
static inline __attribute__((always_inline)) void fetch_some(struct ahead *ahead, size_t lines) {
    if (ahead->lead < CHUNK_ELEMENTS / LINE_ELEMENTS)
        fetch(ahead, lines);
}
