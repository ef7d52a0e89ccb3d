/* Moving pages between their regions and the disks. Each is whole in one place, and the table says
 * so, before the other lets go of it.
 *
 * A pass sweeps the whole state, so a cache would have lost each page just before its next use.
 * Instead a fixed part stays at home: pages leave from the end, and come back from the start. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/crash.h"
#include "common/movable.h"
#include "daemon/runner/paging/parts.h"

/* Pages in flight, which is also what a move from disk to disk takes beyond the job's charge. */
enum { BATCH = 16 };

/* The movable pages of some extents: the weights', if any, and then the state's. */
struct movables {
    struct pages *runs;
    uint32_t count;
    const struct memory *memory;
    uint32_t extent;
    enum region region;
};

static void free_movables(struct movables *movables) { free(movables->runs); }
#define AUTO_MOVABLES __attribute__((cleanup(free_movables)))

static struct extent_records records_of(const struct memory *memory, uint32_t index) {
    const struct extent *extent = &memory->control->extents[index];
    return (struct extent_records){extent, memory->control->tensors + extent->first_tensor,
                                   sizeof(struct tensor_record)};
}

static void add_run(void *context, uint64_t first, uint64_t end) {
    struct movables *list = context;
    const struct memory *memory = list->memory;
    const uint64_t origin = memory->control->extents[list->extent].span[list->region].offset;
    if (list->runs)
        list->runs[list->count] = (struct pages){
            page_number(list->region, first), page_number(list->region, end),
            (char *)memory->extents[list->extent][list->region] + (first * PAGE_BYTES - origin)};
    list->count++;
}

static void add_runs(struct movables *list, uint32_t first, uint32_t end, bool weights) {
    list->count = 0;
    for (int part = weights ? 0 : 1; part < 2; part++) {
        list->region = part ? REGION_STATE : REGION_WEIGHTS;
        for (list->extent = first; list->extent < end; list->extent++)
            movable_pages(records_of(list->memory, list->extent), list->region, add_run, list);
    }
}

static gradd_code list_movables(struct movables *list, uint32_t first, uint32_t end, bool weights,
                                gradd_error *error) {
    add_runs(list, first, end, weights);
    if (!(list->runs = calloc(list->count + 1, sizeof *list->runs)))
        return FAIL_NO_MEMORY(error);
    add_runs(list, first, end, weights);
    return GRADD_OK;
}

static uint32_t length_of(struct pages pages) { return pages.end - pages.first; }

static struct pages part_of(struct pages run, uint32_t first, uint32_t end) {
    return (struct pages){first, end, run.home + (first - run.first) * PAGE_BYTES};
}

/* Takes the last pages of `rest` that are at home, up to `most` neighbours. */
static struct pages take_last_at_home(const struct pager *pager, struct pages *rest,
                                      uint64_t most) {
    while (rest->end > rest->first && pager->table[rest->end - 1].place)
        rest->end--;
    const uint32_t end = rest->end;
    while (rest->end > rest->first && end - rest->end < most && !pager->table[rest->end - 1].place)
        rest->end--;
    return part_of(*rest, rest->end, end);
}

static struct span span_in_region(struct pages pages) {
    return (struct span){page_offset(pages.first), length_of(pages) * PAGE_BYTES};
}

static struct span span_on_disk(const struct pager *pager, struct pages pages) {
    return (struct span){page_offset_on_disk(pager, pages.first), length_of(pages) * PAGE_BYTES};
}

static void leave_home(struct pages pages) {
    map_nothing(pages);
    file_discard(RUNNER_REGION_FD + (int)page_region(pages.first), span_in_region(pages));
}

struct batch {
    struct pager *pager;
    struct batched {
        struct transfer transfer;
        struct batch *batch;
    } all[BATCH];
    uint32_t pending;
    int failure;
};

static void on_transferred(struct transfer *transfer) {
    struct batch *batch = CONTAINER_OF(transfer, struct batched, transfer)->batch;
    struct pager *pager = batch->pager;
    pthread_mutex_lock(&pager->lock);
    batch->failure = batch->failure ? batch->failure : transfer->failure;
    batch->pending--;
    pthread_mutex_unlock(&pager->lock);
    pthread_cond_broadcast(&pager->changed);
}

/* Straight from or to their homes. Returns an errno. */
static int transfer(struct pager *pager, struct pages pages, unsigned disk, bool writing) {
    struct batch batch = {pager, .pending = length_of(pages)};
    for (uint32_t i = 0; i < length_of(pages); i++) {
        batch.all[i] = (struct batched){
            page_transfer(pager, pages.first + i, disk, pages.home + i * PAGE_BYTES, writing),
            &batch};
        batch.all[i].transfer.done = on_transferred;
        io_submit(&pager->io, &batch.all[i].transfer);
    }
    pthread_mutex_lock(&pager->lock);
    pager->moving = &batch.all->transfer;
    pager->moving_since = monotonic_seconds();
    while (batch.pending)
        pager_wait(pager);
    pager->moving = NULL;
    pager_recover(pager);
    pthread_mutex_unlock(&pager->lock);
    return batch.failure;
}

static gradd_code disk_failed(struct pager *pager, unsigned disk, const char *what, int cause,
                              gradd_error *error) {
    pager->paging->failed_disk = 1 + disk;
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "cannot %s the job's file in %s: %s; nothing is lost, so mend that and try again",
                what, file_directory(RUNNER_DISK_FD + (int)disk).text, strerror(cause));
}

static void note_spilled(struct pager *pager, uint32_t page, unsigned disk, uint64_t checksum) {
    struct page *entry = &pager->table[page];
    entry->checksum = checksum;
    entry->unchecked = false;
    atomic_signal_fence(memory_order_seq_cst);
    entry->place = (uint8_t)(1 + disk);
    pager->paging->spill.pages[disk]++;
}

static uint64_t checksum_of_zeros(void) {
    static char zeros[PAGE_BYTES]; /* never written, so it takes no memory */
    return page_checksum(zeros);
}

static gradd_code move_out(struct pager *pager, struct pages pages, unsigned disk, bool blank,
                           gradd_error *error) {
    if (blank) /* a declaration that a crash cut short may have left something here */
        level_discard(pager, disk, span_on_disk(pager, pages));
    gradd_code code = level_reserve(pager, disk, span_on_disk(pager, pages), error);
    const int failure = code != GRADD_OK || blank ? 0 : transfer(pager, pages, disk, true);
    if (failure)
        code = disk_failed(pager, disk, "write", failure, error);
    if (code != GRADD_OK) {
        pager->paging->failed_disk = 1 + disk;
        level_discard(pager, disk, span_on_disk(pager, pages));
        return code;
    }
    const uint64_t zeros = blank ? checksum_of_zeros() : 0;
    for (uint32_t i = 0; i < length_of(pages); i++) {
        crash_point("spilling");
        note_spilled(pager, pages.first + i, disk,
                     blank ? zeros : page_checksum(pages.home + i * PAGE_BYTES));
    }
    crash_point("spilled");
    leave_home(pages);
    return GRADD_OK;
}

/* The first that is not what was written, or the end. */
static uint32_t first_damaged(const struct pager *pager, struct pages pages) {
    for (; pages.first < pages.end; pages.first++, pages.home += PAGE_BYTES)
        if (!page_accept(pager, pages.first, page_checksum(pages.home)))
            break;
    return pages.first;
}

static gradd_code read_home(struct pager *pager, struct pages pages, unsigned disk,
                            gradd_error *error) {
    TRY(memory_take_pages(pages.home, length_of(pages) * PAGE_BYTES, pager->workers, error));
    uint32_t damaged = pages.first;
    for (int readings = 0; readings < MOST_READINGS; readings++) {
        const int failure = transfer(pager, pages, disk, false);
        if (failure && failure != ENODATA)
            return disk_failed(pager, disk, "read", failure, error);
        if (!failure && (damaged = first_damaged(pager, pages)) == pages.end)
            return GRADD_OK;
    }
    pthread_mutex_lock(&pager->lock);
    page_condemn(pager, damaged);
    pthread_mutex_unlock(&pager->lock);
    return pager_settle(pager, error);
}

static gradd_code move_in(struct pager *pager, struct pages pages, gradd_error *error) {
    const unsigned disk = pager->table[pages.first].place - 1U;
    map_home(pages);
    const gradd_code code = read_home(pager, pages, disk, error);
    if (code != GRADD_OK) {
        leave_home(pages);
        return code;
    }
    for (uint32_t page = pages.first; page < pages.end; page++) {
        crash_point("unspilling");
        pager->table[page].place = 0;
        pager->paging->spill.pages[disk]--;
    }
    level_discard(pager, disk, span_on_disk(pager, pages));
    return GRADD_OK;
}

static gradd_code fill_disks(struct pager *pager, const struct movables *list,
                             const struct spill *goal, bool blank, gradd_error *error) {
    const uint64_t *now = pager->paging->spill.pages;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++) {
        for (uint32_t i = list->count; i > 0 && now[disk] < goal->pages[disk]; i--) {
            for (struct pages rest = list->runs[i - 1];
                 length_of(rest) && now[disk] < goal->pages[disk];) {
                const uint64_t wanted = goal->pages[disk] - now[disk];
                const struct pages pages =
                    take_last_at_home(pager, &rest, min_u64(wanted, blank ? 64 * BATCH : BATCH));
                if (length_of(pages))
                    TRY(move_out(pager, pages, disk, blank, error));
                atomic_fetch_add(&pager->memory->control->heartbeat, 1);
            }
        }
    }
    return GRADD_OK;
}

/* Brings up to `*most` pages home from disks that have more than the goal, and counts them off. */
static gradd_code drain_run(struct pager *pager, struct pages rest, const struct spill *goal,
                            uint64_t *most, gradd_error *error) {
    const uint64_t *now = pager->paging->spill.pages;
    for (struct pages run; *most && next_spilled_run(pager, &rest, &run);) {
        const unsigned disk = pager->table[run.first].place - 1U;
        while (*most && length_of(run) && now[disk] > goal->pages[disk]) {
            /* Batches end where huge pages do. */
            const uint64_t count = min_u64(min_u64(length_of(run), BATCH - run.first % 2),
                                           min_u64(*most, now[disk] - goal->pages[disk]));
            TRY(move_in(pager, part_of(run, run.first, run.first + count), error));
            run = part_of(run, run.first + count, run.end);
            *most -= count;
        }
    }
    return GRADD_OK;
}

static void drop_gradients(void *unused, uint64_t first, uint64_t end) {
    (void)unused;
    file_discard(RUNNER_REGION_FD + REGION_GRADIENTS,
                 (struct span){first * PAGE_BYTES, (end - first) * PAGE_BYTES});
}

static gradd_code shelve(struct pager *pager, gradd_error *error) {
    struct stat state;
    if (!pager->paging->spill.shelved) {
        if (fstat(RUNNER_REGION_FD + REGION_STATE, &state) != 0)
            return FAIL(error, GRADD_INTERNAL, "cannot measure the job's state: %m");
        pager->paging->weights_origin = round_up((uint64_t)state.st_size, HUGE_PAGE);
        atomic_signal_fence(memory_order_seq_cst);
        pager->paging->spill.shelved = true;
    }
    for (uint32_t i = 0; i < pager->memory->control->description.extent_count; i++)
        movable_pages(records_of(pager->memory, i), REGION_GRADIENTS, drop_gradients, NULL);
    return GRADD_OK;
}

static gradd_code unshelve(struct pager *pager, const struct movables *list, gradd_error *error) {
    uint64_t all = UINT64_MAX;
    for (uint32_t i = 0; i < list->count && page_region(list->runs[i].first) != REGION_STATE; i++)
        TRY(drain_run(pager, list->runs[i], &(struct spill){0}, &all, error));
    pager->paging->spill.shelved = false;
    memory_take_later(pager->memory, 0);
    return GRADD_OK;
}

static gradd_code move(struct pager *pager, const struct spill *goal, gradd_error *error) {
    const struct spill *now = &pager->paging->spill;
    AUTO_MOVABLES struct movables list = {.memory = pager->memory};
    TRY(list_movables(&list, 0, pager->memory->control->description.extent_count,
                      goal->shelved || now->shelved, error));
    if (goal->shelved)
        TRY(shelve(pager, error));
    else if (now->shelved)
        TRY(unshelve(pager, &list, error));
    uint32_t weights = 0;
    while (!goal->shelved && weights < list.count &&
           page_region(list.runs[weights].first) != REGION_STATE)
        weights++;
    const struct movables allowed = {list.runs + weights, .count = list.count - weights};
    for (bool moved = true; moved;) { /* out before in, so that the host holds no more */
        TRY(fill_disks(pager, &allowed, goal, false, error));
        uint64_t most = UINT64_MAX;
        for (unsigned disk = 0; disk < MAX_DISKS; disk++)
            most = now->pages[disk] < goal->pages[disk] ? BATCH : most;
        uint64_t left = most;
        for (uint32_t i = 0; i < allowed.count; i++)
            TRY(drain_run(pager, allowed.runs[i], goal, &left, error));
        moved = left < most;
    }
    return GRADD_OK;
}

/* A spilled page needs frames from the first moment, but they take memory only once used. */
static gradd_code begin(struct pager *pager, const struct spill *goal, gradd_error *error) {
    struct spill *now = &pager->paging->spill;
    pager->paging->failed_disk = 0;
    TRY(pager_prepare(pager, error));
    TRY(pager_refresh(pager, error));
    TRY(pager_reserve_plan(pager, spill_pages(now) + spill_pages(goal), error));
    now->frames = max_u64(now->frames, goal->frames);
    return GRADD_OK;
}

/* After a failure the frames stay as many as they were, if any page needs them. */
static void end(struct pager *pager, const struct spill *reached) {
    struct spill *now = &pager->paging->spill;
    if (!pager->table)
        return;
    now->frames = min_u64(reached ? reached->frames : now->frames, spill_pages(now));
    const uint64_t used = now->shelved ? 0 : now->frames * PAGE_BYTES;
    madvise(pager->frame_memory + used, MOST_FRAMES * PAGE_BYTES - used, MADV_REMOVE);
    memory_take_pages(pager->frame_memory, used, pager->workers, NULL);
}

static bool is_reached(const struct pager *pager, const struct spill *goal) {
    const struct spill *now = &pager->paging->spill;
    return memcmp(now->pages, goal->pages, sizeof goal->pages) == 0 &&
           now->shelved == goal->shelved;
}

gradd_code pager_spill(struct pager *pager, const struct spill *goal, gradd_error *error) {
    if (is_reached(pager, goal) && goal->frames == pager->paging->spill.frames)
        return GRADD_OK;
    gradd_code code = begin(pager, goal, error);
    if (code == GRADD_OK)
        code = move(pager, goal, error);
    end(pager, is_reached(pager, goal) ? goal : NULL);
    return code;
}

gradd_code pager_add_extent(struct pager *pager, uint32_t extent, const struct spill *goal,
                            gradd_error *error) {
    static const enum region regions[] = {REGION_STATE, REGION_WEIGHTS};
    for (size_t i = 0; i < COUNT_OF(regions) && pager->table; i++) {
        const struct pages pages = extent_pages(pager->memory, extent, regions[i]);
        memset(pager->table + pages.first, 0, length_of(pages) * sizeof *pager->table);
    }
    if (is_reached(pager, goal))
        return GRADD_OK;
    AUTO_MOVABLES struct movables list = {.memory = pager->memory};
    TRY(begin(pager, goal, error));
    TRY(list_movables(&list, extent, extent + 1, false, error));
    TRY(fill_disks(pager, &list, goal, true, error));
    end(pager, goal);
    return GRADD_OK;
}

void pager_drop_extent(struct pager *pager, uint32_t extent, uint32_t frames) {
    if (!pager->table || !pager->memory->extents[extent][REGION_STATE])
        return;
    pager_settle(pager, NULL);
    struct pages rest = extent_pages(pager->memory, extent, REGION_STATE);
    for (struct pages run; next_spilled_run(pager, &rest, &run);) {
        const unsigned disk = pager->table[run.first].place - 1U;
        level_discard(pager, disk, span_on_disk(pager, run));
        memset(pager->table + run.first, 0, length_of(run) * sizeof *pager->table);
        pager->paging->spill.pages[disk] -= length_of(run);
    }
    end(pager, &(struct spill){.frames = frames});
}
