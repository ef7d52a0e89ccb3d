/* Which part of a job's state a rank holds (docs/ranks.md). gradd lays its tensors out by this, and
 * each runner works out from it what every other member has. Pure functions. */
#pragma once

#include "common/bounds.h"
#include "common/util.h"
#include "kernels/kernels.h"

enum { WHOLE_HOLDING = 1 << 20 };

/* Of each declaration's elements, laid end to end: from `begin` to `end` in WHOLE_HOLDING. */
struct holding {
    uint32_t begin, end;
};

static inline bool holds_any(struct holding holding) { return holding.begin < holding.end; }

static inline bool holds_all(struct holding holding) {
    return holding.begin == 0 && holding.end >= WHOLE_HOLDING;
}

/* Elements of one tensor. An empty range starts at 0. */
struct range {
    uint64_t first, count;
};

static inline struct range range_between(uint64_t first, uint64_t end) {
    return first < end ? (struct range){first, end - first} : (struct range){0};
}

static inline struct range range_overlap(struct range a, struct range b) {
    return range_between(max_u64(a.first, b.first), min_u64(a.first + a.count, b.first + b.count));
}

static inline struct range range_chunk_at(struct range range, uint64_t first) {
    return (struct range){first, min_u64(CHUNK_ELEMENTS, excess(range.first + range.count, first))};
}

#define FOR_EACH_CHUNK_IN(name, range_)                                                            \
    for (struct range name = range_chunk_at((range_), (range_).first); (name).count;               \
         (name) = range_chunk_at((range_), (name).first + CHUNK_ELEMENTS))

/* Where a tensor lies among the `total` elements of its declaration. */
struct berth {
    uint64_t before, elements, total;
    bool whole; /* it is never cut, and goes to the holding that has its middle */
};

static inline uint64_t holding_cut(uint32_t fraction, struct berth berth) {
    const uint64_t at = berth.total / WHOLE_HOLDING * fraction +
                        berth.total % WHOLE_HOLDING * fraction / WHOLE_HOLDING;
    const uint64_t element = excess(at, berth.before);
    if (berth.whole)
        return element > berth.elements / 2 ? berth.elements : 0;
    return element >= berth.elements ? berth.elements : element / CHUNK_ELEMENTS * CHUNK_ELEMENTS;
}

/* Whole chunks, so holdings that meet have ranges that meet. */
static inline struct range holding_range(struct holding holding, struct berth berth) {
    return range_between(holding_cut(min_u64(holding.begin, WHOLE_HOLDING), berth),
                         holding_cut(min_u64(holding.end, WHOLE_HOLDING), berth));
}
