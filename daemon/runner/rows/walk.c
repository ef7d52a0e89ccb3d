#include "daemon/runner/rows/walk.h"

#include <string.h>

const float absent_chunk[CHUNK_ELEMENTS] = {[0 ... CHUNK_ELEMENTS - 1] = ABSENT_GRADIENT};

bool rows_coast(const struct work *work, const struct part *part) {
    const struct rule *rule = work->memory->rule;
    return rule->coasts && rule->coasts(work->memory->control->groups[part->tensor->group].value);
}

enum reach rows_reach(const struct work *work, const struct part *part, enum pass_kind kind) {
    if (kind == PASS_ACCUMULATE) /* a window's first step clears what the last one left */
        return part->accumulated ? REACH_ROWS : REACH_WINDOW;
    if (kind == PASS_UPDATE && rows_coast(work, part))
        return REACH_ALL;
    return part->accumulated ? REACH_WINDOW : REACH_ROWS;
}

static uint64_t block_start(uint64_t element) { return element - element % STATE_BLOCK; }

static bool has_more(const struct walk *walk, const struct row *row, uint64_t end) {
    return (uint64_t)(row - walk->rows->all) < walk->rows->count && row->first < end;
}

/* The first row that starts at this element or later. */
static const struct row *row_from(const struct rows *rows, uint64_t element) {
    const struct row *row = rows->all;
    for (uint64_t count = rows->count; count;) {
        const uint64_t half = count / 2;
        const bool later = row[half].first < element;
        row += later ? half + 1 : 0;
        count = later ? count - half - 1 : half;
    }
    return row;
}

struct walk walk_begin(const struct piece *piece, enum reach reach, uint64_t first,
                       uint64_t count) {
    const struct rows *rows = &piece->part->rows;
    const uint64_t at = piece->slice->first + first;
    return (struct walk){
        .rows = rows,
        .dtype = piece->part->tensor->gradient_dtype,
        .reach = reach,
        .gaps = reach == REACH_WINDOW ? rows->earlier : NULL,
        .origin = piece->slice->first,
        .at = at,
        .end = at + count,
        .next = row_from(rows, excess(at + 1, rows->width)),
    };
}

/* The first block from `at` on that a row touches, or else the end. */
static uint64_t next_touched(const struct walk *walk) {
    return has_more(walk, walk->next, walk->end) ? max_u64(walk->at, block_start(walk->next->first))
                                                 : walk->end;
}

/* The end of the run of touched blocks that starts at `at`. */
static uint64_t end_of_touched(const struct walk *walk, uint64_t limit) {
    uint64_t end = walk->at;
    for (const struct row *row = walk->next; end < limit && has_more(walk, row, end + STATE_BLOCK);
         row++)
        end = round_up(row->first + walk->rows->width, STATE_BLOCK);
    return min_u64(end, limit);
}

/* The first block from `at` on whose bit is `wanted`, or else `limit`. */
static uint64_t find_block(const uint64_t *bits, bool wanted, uint64_t at, uint64_t limit) {
    while (at < limit) {
        const uint64_t block = at / STATE_BLOCK;
        const uint64_t word = (wanted ? bits[block / 64] : ~bits[block / 64]) >> block % 64;
        if (word)
            return min_u64((block + (uint64_t)__builtin_ctzll(word)) * STATE_BLOCK, limit);
        at = round_up(block + 1, 64) * STATE_BLOCK;
    }
    return limit;
}

static uint64_t next_visited(const struct walk *walk, uint64_t touched) {
    if (walk->reach == REACH_ROWS)
        return touched;
    return walk->gaps ? find_block(walk->gaps, true, walk->at, touched) : walk->at;
}

static uint64_t end_of_gap(const struct walk *walk, uint64_t limit) {
    return walk->gaps ? find_block(walk->gaps, false, walk->at, limit) : limit;
}

bool walk_next(struct walk *walk, struct stretch *out) {
    while (has_more(walk, walk->next, excess(walk->at + 1, walk->rows->width)))
        walk->next++;
    const uint64_t touched = next_touched(walk);
    if ((walk->at = next_visited(walk, touched)) == walk->end)
        return false;
    uint64_t end = min_u64(round_up(walk->at + 1, CHUNK_ELEMENTS), walk->end);
    if (walk->reach != REACH_CHUNKS)
        end = touched > walk->at ? end_of_gap(walk, min_u64(touched, end))
                                 : end_of_touched(walk, end);
    *out = (struct stretch){walk->at - walk->origin, end - walk->at, touched >= end};
    walk->at = end;
    return true;
}

void walk_sum(const struct walk *walk, enum isa isa, struct stretch stretch, float *out) {
    const struct rows *rows = walk->rows;
    const uint64_t begin = walk->origin + stretch.first;
    const uint64_t end = begin + stretch.count;
    memcpy(out, absent_chunk, stretch.count * sizeof *out);
    for (const struct row *row = walk->next; has_more(walk, row, end); row++) {
        const uint64_t first = max_u64(row->first, begin);
        const uint64_t count = min_u64(row->first + rows->width, end) - first;
        const uint64_t value = row->place * rows->width + (first - row->first);
        float *sum = out + (first - begin);
        if (row == walk->next || row->first != row[-1].first)
            memset(sum, 0, count * sizeof *sum);
        const struct gradient added = {rows->values + value * dtype_size(walk->dtype), sum,
                                       walk->dtype, 1};
        kernel_accumulate(isa, &added, sum, count);
    }
}

struct stretch walk_extent(const struct walk *walk) {
    const uint64_t begin = next_visited(walk, next_touched(walk));
    uint64_t end = walk->end;
    if (walk->reach == REACH_ROWS || walk->gaps) {
        struct walk rest = *walk;
        end = begin;
        for (struct stretch stretch; walk_next(&rest, &stretch);)
            end = rest.at;
    }
    return (struct stretch){begin - walk->origin, end - begin, false};
}

static void *advanced(const void *array, uint64_t bytes) {
    return array ? (char *)array + bytes : NULL;
}

void aim_update(struct update *update, const struct update *whole, struct stretch stretch,
                const float *values) {
    const uint64_t first = stretch.first;
    update->weights = advanced(whole->weights, first * dtype_size(whole->dtype));
    update->master = advanced(whole->master, first * master_size(whole->dtype));
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        update->slots[s] = advanced(whole->slots[s], first * state_size(whole->format));
        update->scales[s] = advanced(whole->scales[s], first / STATE_BLOCK);
    }
    update->first = whole->first + first;
    update->gradient.values = values;
    update->gradient.dtype = DTYPE_F32;
    update->gradient.accumulated = advanced(whole->gradient.accumulated, first * sizeof(float));
}
