#include "daemon/runner/rows/windows.h"

#include <string.h>

/* A trainer that has not asked for a loan may write at any time. One that has may write until the
 * step after its loan, so nothing is learnt under a loan either. */
static bool is_state_private(const struct job_control *control) {
    return control->paging.movable && control->paging.loan != LOAN_WRITE;
}

static uint64_t number_of(const struct work *work, const struct part *part) {
    return (uint64_t)(part->tensor - work->memory->control->tensors);
}

static struct window *known(const struct windows *windows, uint64_t tensor) {
    struct window *window = tensor < windows->count ? &windows->by_tensor[tensor] : NULL;
    return window && window->blocks && window->era == windows->era ? window : NULL;
}

void windows_recall(const struct windows *windows, struct work *work) {
    if (!windows->count || !is_state_private(work->memory->control))
        return;
    for (struct part *part = work->parts; part < work->parts + work->part_count; part++) {
        const struct window *window = known(windows, number_of(work, part));
        part->rows.earlier = window ? window->blocks : NULL;
    }
}

static struct window *start(struct windows *windows, const struct work *work,
                            const struct part *part) {
    const uint32_t count = work->memory->cuts.count.tensors;
    if (windows->count < count) {
        struct window *all = reallocarray(windows->by_tensor, count, sizeof *all);
        if (!all)
            return NULL;
        memset(all + windows->count, 0, (count - windows->count) * sizeof *all);
        windows->by_tensor = all;
        windows->count = count;
    }
    struct window *window = &windows->by_tensor[number_of(work, part)];
    const size_t size = (part->tensor->elements / STATE_BLOCK / 64 + 1) * sizeof(uint64_t);
    if (!window->blocks && !(window->blocks = malloc(size)))
        return NULL;
    memset(window->blocks, 0, size);
    window->era = windows->era;
    return window;
}

static void mark(uint64_t *blocks, const struct rows *rows) {
    for (uint64_t i = 0, block = 0; i < rows->count; i++) {
        const uint64_t end = divide_up(rows->all[i].first + rows->width, STATE_BLOCK);
        for (block = max_u64(block, rows->all[i].first / STATE_BLOCK); block < end; block++)
            blocks[block / 64] |= UINT64_C(1) << block % 64;
    }
}

void windows_note(struct windows *windows, const struct work *work) {
    if (!is_state_private(work->memory->control)) {
        windows_forget(windows);
        return;
    }
    for (const struct part *part = work->parts; part < work->parts + work->part_count; part++) {
        struct window *window = known(windows, number_of(work, part));
        if (window && part->ready && !(part->as_rows && part->accumulated))
            window->era--; /* the pass has written other blocks than it lists */
        if (part->as_rows && !part->accumulated)
            window = start(windows, work, part);
        if (part->as_rows && window)
            mark(window->blocks, &part->rows);
    }
}
