#include "daemon/runner/rows/cpu.h"

#include <string.h>

#include "common/crash.h"

/* Rows lie at random, where no hardware prefetcher finds them. Once a wide one has begun, it does.
 */
enum { ROWS_AHEAD = 2, MOST_FETCHED = 512 /* bytes */, CACHE_LINE = 64 };

static struct walk begin(const struct cpu_pass *pass, const struct piece *piece, uint64_t first,
                         uint64_t count) {
    return walk_begin(piece, rows_reach(pass->work, piece->part, pass->kind), first, count);
}

void rows_narrow(const struct cpu_pass *pass, const struct piece *piece, uint64_t *first,
                 uint64_t *count) {
    const struct walk walk = begin(pass, piece, *first, *count);
    const struct stretch extent = walk_extent(&walk);
    *first = extent.first;
    *count = extent.count;
}

bool rows_sweep(const struct cpu_pass *pass, const struct part *part, enum buffer buffer) {
    return !part->as_rows || (buffer == BUFFER_WEIGHTS && rows_coast(pass->work, part));
}

/* Unless it is inlined, GCC drops the call of a function that only prefetches. */
#define FETCHING static inline __attribute__((always_inline))

FETCHING void fetch(const void *array, uint64_t first, uint64_t count, size_t element_size) {
    const uint64_t size = array ? min_u64(count * element_size, MOST_FETCHED) : 0;
    for (uint64_t line = 0; line < size; line += CACHE_LINE)
        __builtin_prefetch((const char *)array + first * element_size + line);
}

/* `whole` is null if only the values will be read. */
FETCHING void fetch_ahead(const struct walk *walk, const struct update *whole) {
    const struct rows *rows = walk->rows;
    const uint64_t ahead = (uint64_t)(walk->next - rows->all) + ROWS_AHEAD;
    if (ahead >= rows->count)
        return;
    const struct row row = rows->all[ahead];
    fetch(rows->values, row.place * rows->width, rows->width, dtype_size(walk->dtype));
    if (!whole || row.first < walk->at || row.first >= walk->end)
        return;
    const uint64_t first = row.first - walk->origin;
    fetch(whole->weights, first, rows->width, dtype_size(whole->dtype));
    fetch(whole->master, first, rows->width, master_size(whole->dtype));
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
        fetch(whole->slots[s], first, rows->width, state_size(whole->format));
}

/* A block of zeros adds nothing to any lane, so a chunk's other blocks, side by side, have the very
 * sum of the whole chunk. */
void rows_inspect(const struct work *work, enum isa isa, const struct piece *piece, uint64_t first,
                  uint64_t count) {
    _Static_assert(STATE_BLOCK % SUM_LANES == 0, "leaving a block out moves no element's lane");
    _Alignas(64) float values[CHUNK_ELEMENTS];
    _Alignas(64) float accumulated[CHUNK_ELEMENTS];
    const struct part *part = piece->part;
    const float *accumulator =
        part->accumulated
            ? memory_at(work->memory, part->tensor, BUFFER_ACCUMULATOR, piece->slice->first)
            : NULL;
    const struct gradient gradient = {values, accumulator ? accumulated : NULL, DTYPE_F32,
                                      work->unscale};
    memset(piece->sums + first / CHUNK_ELEMENTS, 0,
           divide_up(count, CHUNK_ELEMENTS) * sizeof *piece->sums);
    struct walk walk = walk_begin(piece, rows_reach(work, part, PASS_INSPECT), first, count);
    struct stretch stretch;
    for (bool more = walk_next(&walk, &stretch); more;) {
        const uint64_t chunk = stretch.first / CHUNK_ELEMENTS;
        size_t filled = 0;
        for (; more && stretch.first / CHUNK_ELEMENTS == chunk; more = walk_next(&walk, &stretch)) {
            fetch_ahead(&walk, NULL);
            walk_sum(&walk, isa, stretch, values + filled);
            if (accumulator)
                memcpy(accumulated + filled, accumulator + stretch.first,
                       stretch.count * sizeof *accumulator);
            filled += stretch.count;
        }
        piece->sums[chunk] = kernel_sum_squares(isa, &gradient, filled);
    }
}

/* What one call of rows_run() works with. */
struct errand {
    const struct cpu_pass *pass;
    struct update whole, update; /* for the piece, and for the stretch in hand */
    float *sum;
    struct bookmark bookmark; /* of the piece's element 0, modulo 2^64 */
};

static void apply(struct errand *errand, struct stretch stretch, const float *values) {
    const struct cpu_pass *pass = errand->pass;
    struct update *update = &errand->update;
    aim_update(update, &errand->whole, stretch, values);
    const struct bookmark bookmark = {errand->bookmark.journal,
                                      errand->bookmark.origin + stretch.first};
    if (pass->kind == PASS_UPDATE)
        kernel_update_once(pass->isa, pass->work->memory->rule, update, stretch.count, bookmark);
    else
        kernel_accumulate_once(pass->isa, &update->gradient, errand->sum + stretch.first,
                               stretch.count, bookmark);
}

/* The blocks of a gap that the window's earlier steps touched. An update does not write the
 * accumulator, so a runner that takes over finds the same ones. */
static void apply_to_accumulated(struct errand *errand, struct stretch gap) {
    const float *accumulated = errand->whole.gradient.accumulated;
    for (uint64_t at = gap.first; at < gap.first + gap.count; at += STATE_BLOCK) {
        const struct stretch block = {at, min_u64(STATE_BLOCK, gap.first + gap.count - at), true};
        /* NOLINTNEXTLINE(*-suspicious-memory-comparison,cert-*): the sign of zero is the point */
        if (memcmp(accumulated + at, absent_chunk, block.count * sizeof *accumulated) != 0)
            apply(errand, block, absent_chunk);
    }
}

void rows_run(const struct cpu_pass *pass, const struct piece *piece, uint64_t first,
              uint64_t count, struct bookmark bookmark) {
    const struct work *work = pass->work;
    if (pass->kind == PASS_INSPECT) {
        rows_inspect(work, pass->isa, piece, first, count);
        return;
    }
    const struct buffers buffers = memory_buffers(work->memory, piece->slice);
    const struct update whole = work_update(work, piece, &buffers, 0);
    struct errand errand = {pass, whole, whole, work_sum(piece, &buffers, 0),
                            (struct bookmark){bookmark.journal, bookmark.origin - first}};
    struct walk walk = begin(pass, piece, first, count);
    const bool updating = pass->kind == PASS_UPDATE;
    const bool unknown_gaps = updating && walk.reach == REACH_WINDOW && !walk.gaps;
    _Alignas(64) float values[CHUNK_ELEMENTS];
    for (struct stretch stretch; walk_next(&walk, &stretch);) {
        if (stretch.is_gap && unknown_gaps) {
            apply_to_accumulated(&errand, stretch);
        } else if (stretch.is_gap) {
            apply(&errand, stretch, absent_chunk);
        } else {
            fetch_ahead(&walk, updating ? &errand.whole : NULL);
            walk_sum(&walk, pass->isa, stretch, values);
            apply(&errand, stretch, values);
            crash_point("row");
        }
    }
}
