/* A radix sort, lowest digit first, over only the bits in which the rows differ. */
#include "daemon/runner/rows/sort.h"

#include <stdbool.h>
#include <string.h>

/* The counts, and a line of each bucket, stay in the caches. A million rows take two passes. */
enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

static void sort_by_digit(const struct row *rows, uint64_t count, int shift, struct row *out) {
    uint64_t next[DIGITS] = {0};
    for (uint64_t i = 0; i < count; i++)
        next[(rows[i].first >> shift) % DIGITS]++;
    for (uint64_t digit = 0, before = 0; digit < DIGITS; digit++) {
        const uint64_t own = next[digit];
        next[digit] = before;
        before += own;
    }
    for (uint64_t i = 0; i < count; i++)
        out[next[(rows[i].first >> shift) % DIGITS]++] = rows[i];
}

/* Zero if they are in order already, as a coalesced gradient's are. */
static uint64_t bits_to_sort(const struct row *rows, uint64_t count) {
    uint64_t differing = 0;
    bool ordered = true;
    for (uint64_t i = 1; i < count; i++) {
        differing |= rows[i].first ^ rows[0].first;
        ordered &= rows[i - 1].first <= rows[i].first;
    }
    return ordered ? 0 : differing;
}

uint64_t sort_rows(struct row *rows, uint64_t count, struct row *spare,
                   _Atomic uint64_t *heartbeat) {
    struct row *from = rows;
    for (uint64_t bits = bits_to_sort(rows, count); bits;) {
        const int shift = __builtin_ctzll(bits);
        struct row *to = from == rows ? spare : rows;
        sort_by_digit(from, count, shift, to);
        from = to;
        bits &= ~((uint64_t)(DIGITS - 1) << shift);
        atomic_fetch_add(heartbeat, 1);
    }
    if (from != rows)
        memcpy(rows, from, count * sizeof *rows);
    uint64_t distinct = count > 0;
    for (uint64_t i = 1; i < count; i++)
        distinct += rows[i].first != rows[i - 1].first;
    return distinct;
}
