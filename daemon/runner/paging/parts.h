/* What the files of paging/ share. */
#pragma once

#include "common/channel.h"
#include "daemon/runner/paging/pager.h"

/* A page that does not match its checksum is read this often, in case the fault was on the way. */
enum { MOST_READINGS = 3 };

#define FOR_EACH_FRAME(name, pager)                                                                \
    for (struct frame * (name) = (pager)->frames;                                                  \
         (name) < (pager)->frames + (pager)->paging->spill.frames; (name)++)

static inline uint32_t page_number(enum region region, uint64_t page) {
    return (uint32_t)(region == REGION_STATE ? page : MAX_PAGES + page);
}

static inline enum region page_region(uint32_t page) {
    return page < MAX_PAGES ? REGION_STATE : REGION_WEIGHTS;
}

/* In its region. */
static inline uint64_t page_offset(uint32_t page) { return page % MAX_PAGES * PAGE_BYTES; }

static inline uint64_t page_offset_on_disk(const struct pager *pager, uint32_t page) {
    return page_offset(page) + (page < MAX_PAGES ? 0 : pager->paging->weights_origin);
}

static inline struct pages extent_pages(const struct memory *memory, uint32_t extent,
                                        enum region region) {
    return pages_of(memory, extent, region, memory->extents[extent][region],
                    memory->control->extents[extent].span[region].size);
}

/* ---- files.c ---- */

/* Maps the table and the frames, and starts the threads, unless that has been done. */
gradd_code pager_prepare(struct pager *pager, gradd_error *error);

/* Takes the first of `rest`'s runs of spilled pages that lie on one disk. False if it has none. */
bool next_spilled_run(const struct pager *pager, struct pages *rest, struct pages *run);

/* A failure leaves the runner without a way to the page, so it exits, and gradd starts another. */
void map_nothing(struct pages pages);
void map_home(struct pages pages);
void map_frame(const struct pager *pager, const struct frame *frame);

struct path_text {
    char text[256];
};

/* The file's directory, for messages. */
struct path_text file_directory(int fd);

struct transfer page_transfer(const struct pager *pager, uint32_t page, unsigned disk, char *data,
                              bool writing);
uint64_t page_checksum(const char *data);

/* Whether bytes that were read are the page's. */
bool page_accept(const struct pager *pager, uint32_t page, uint64_t checksum);
/* Sets `damage`, under the lock. */
void page_condemn(struct pager *pager, uint32_t page);

/* ---- frames.c ---- */

gradd_code pager_reserve_plan(struct pager *pager, uint64_t pages, gradd_error *error);

/* Holds one page, which no plan has announced. Any thread. */
bool pager_hold_now(struct pager *pager, struct pages page, bool writing);

/* ---- remote.c ---- */

/* Whether the level's pages are at a peer now. */
bool level_is_remote(const struct pager *pager, unsigned disk);
/* As file_reserve() and file_discard(), for a level of either kind. */
gradd_code level_reserve(struct pager *pager, unsigned disk, struct span span, gradd_error *error);
void level_discard(struct pager *pager, unsigned disk, struct span span);

/* Under the lock: sets `damage` if the frame has waited for its peer for too long. */
void remote_check_patience(struct pager *pager, const struct frame *frame, double now);

/* For a loan: takes the room, shows each page while it is held (any thread), and finishes. */
gradd_code remote_begin_views(struct pager *pager, const struct spilled_run *runs, uint32_t count,
                              gradd_error *error);
void remote_show(struct pager *pager, struct planned_page page);
void remote_finish_views(struct pager *pager);
/* With empty frames: sends the pages back if the loan has ended. Those that cannot go stay. */
void remote_end_views(struct pager *pager);
/* Frees what a view that is over, or was never finished, has left. */
void remote_empty_views(const struct pager *pager);

/* ---- suspension.c ---- */

/* Under the lock: waits for news, but not for long, and looks after the frames' transfers. */
void pager_wait(struct pager *pager);
/* Under the lock: a frame's transfer has worked. */
void pager_recover(struct pager *pager);
