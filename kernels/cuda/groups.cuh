/* A group is the eight elements that one thread moves between memory and registers, 16 bytes at a
 * time. The code of elements.h then works on the registers.
 *
 * Loading and decoding are apart because a thread stalls at the first use of a loaded value: it
 * must start all of its loads before it decodes any. */
#pragma once

#include <string.h>

#include "kernels/elements.h"

enum { GROUP = 8, HALF_GROUP = GROUP / 2 };

/* An array stays in registers only if every index is a constant. */
#define UNROLLED(i, count) VEC_UNROLL(GROUP) for (unsigned i = 0; i < (count); i++)

/* The first element of each half of a group. */
struct place {
    size_t low, high;
};

/* The place of one of `threads` threads that share the elements from `start` on. A 16-bit buffer
 * needs a group in one piece. Without one, neighbours take turns by halves, so that each access of
 * theirs is contiguous. */
VEC_INLINE place place_among(unsigned threads, unsigned thread, size_t start, bool all_fp32) {
    const size_t low = start + thread * (all_fp32 ? HALF_GROUP : GROUP);
    return {low, low + (all_fp32 ? threads : 1) * HALF_GROUP};
}

/* A group as memory holds it. 16-bit elements fill only `low`. */
struct packed {
    uint4 low, high;
};

/* `size` is that of an element, or 0 for no buffer. Nothing is read twice, so the accesses are
 * marked as streaming, which leaves the caches to the table of pieces. */
VEC_INLINE packed load_group(const void *buffer, size_t size, place at) {
    packed group = {};
    if (size > 0)
        group.low = __ldcs((const uint4 *)((const char *)buffer + at.low * size));
    if (size > 2)
        group.high = __ldcs((const uint4 *)((const char *)buffer + at.high * size));
    return group;
}

VEC_INLINE void store_group(void *buffer, size_t size, place at, const packed &group) {
    if (size > 0)
        __stcs((uint4 *)((char *)buffer + at.low * size), group.low);
    if (size > 2)
        __stcs((uint4 *)((char *)buffer + at.high * size), group.high);
}

/* A group as the array that elements.h expects. */
template <typename T> struct unpacked { T at[GROUP]; };

template <typename T> VEC_INLINE unpacked<T> unpack(const packed &group) {
    unpacked<T> elements;
    memcpy(&elements, &group, sizeof elements);
    return elements;
}

template <typename T> VEC_INLINE packed pack(const unpacked<T> &elements) {
    packed group = {};
    memcpy(&group, &elements, sizeof elements);
    return group;
}

/* A dtype as a constant, with the types that hold an element and its master. */
template <dtype Dtype, typename Element, typename Master> struct format {
    static constexpr dtype type = Dtype;
    using element = Element;
    using master = Master;
};

/* Calls `function` with the format of `type`. */
template <typename Function> VEC_INLINE void with_format(dtype type, Function function) {
    if (type == DTYPE_BF16)
        function(format<DTYPE_BF16, uint16_t, uint16_t>());
    else if (type == DTYPE_F16)
        function(format<DTYPE_F16, uint16_t, float>());
    else
        function(format<DTYPE_F32, float, float>());
}
