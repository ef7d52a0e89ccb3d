/* A runner's way to the pages that are on disk (common/paging.h).
 *
 * A spilled page's address is not mapped, so that an access that nobody announced crashes instead
 * of reading zeros. While it is held, its frame is mapped there, and arrays look whole to the
 * kernels.
 *
 * A transfer that fails, or hangs, suspends whoever waits for it, and is tried until it works. A
 * page that is damaged, or whose peer is lost, is the end of the job: every hold fails from then
 * on, and pager_settle() says why.
 *
 * The main thread only, unless a function says otherwise. */
#pragma once

#include "common/channel.h"
#include "daemon/runner/memory.h"
#include "daemon/runner/paging/io.h"

enum frame_state {
    FRAME_EMPTY,
    FRAME_READING,
    FRAME_UNCHECKED, /* read; the first to hold it checks and maps it */
    FRAME_CLAIMED,   /* by a thread that hashes it without the lock */
    FRAME_READY,
    FRAME_WRITING,
};

struct frame {
    struct transfer transfer;
    struct pager *pager;
    enum frame_state state;
    uint32_t page;
    char *home;     /* the page's address */
    uint32_t holds; /* with those that are planned */
    uint32_t readings;
    uint64_t checksum;
    double since;  /* of the transfer, or of the last use */
    bool failed;   /* its transfer waits to be tried again */
    bool troubled; /* it has failed, and not worked since */
    double troubled_since;
};

struct planned_page {
    uint32_t page, holds;
    char *home;
};

/* Zero it, and call pager_open(). */
struct pager {
    struct memory *memory;
    struct workers *workers;
    struct paging *paging;
    unsigned disks, direct_disks; /* bit masks */
    bool try_uring;
    uint16_t peers[MAX_DISKS]; /* as in struct start_command */
    double return_after;       /* viewed pages are left where they are until then */

    struct page *table; /* null until a page is first spilled */
    char *frame_memory;
    struct io io;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct frame frames[MOST_FRAMES];
    gradd_error damage;
    const struct transfer *moving; /* one of a move in flight */
    double moving_since;
    bool was_writable; /* by the trainer, since its writes were last seen to the disk */

    struct planned_page *plan; /* with room for every spilled page */
    uint64_t plan_room, plan_length, plan_next;
    uint64_t lanes[BUFFER_COUNT]; /* 1 + the last entry of each array */
};

/* Takes over from the job's last runner, whose transfers it waits for. Every extent must be mapped.
 */
gradd_code pager_open(struct pager *pager, struct memory *memory, struct workers *workers,
                      const struct start_command *start, gradd_error *error);

static inline bool pager_has_pages(const struct pager *pager) {
    return pager->table && pager->paging->spill.frames;
}

/* Writes and empties the frames. It must end every command that held a page. */
gradd_code pager_settle(struct pager *pager, gradd_error *error);

/* ---- A pass, whose order is known: frames.c ---- */

/* The pages that some bytes of an array lie in, spilled or not. */
struct pages {
    uint32_t first, end;
    char *home; /* of the first */
};

struct pages pages_of(const struct memory *memory, uint32_t extent, enum region region,
                      const void *address, uint64_t size);

/* Announce every hold, in the order in which workers claim them, and then start. Pages are read
 * ahead as frames fall free, and each is written as soon as its last hold has ended. A `lane` is an
 * array. */
void pager_plan(struct pager *pager, enum buffer lane, struct pages pages);
void pager_start(struct pager *pager);

/* Any thread. After a false, release nothing. */
bool pager_hold(struct pager *pager, struct pages pages, bool writing);
void pager_release(struct pager *pager, struct pages pages);

/* ---- Any bytes, in or out of the regions, outside a pass: access.c. Any thread. ---- */

bool pager_read(struct pager *pager, void *out, const void *address, uint64_t size);
bool pager_write(struct pager *pager, void *address, const void *data, uint64_t size);
/* With copies of a 4-byte pattern, which the address starts. */
bool pager_fill(struct pager *pager, void *address, uint32_t pattern, uint64_t size);

/* ---- Moves: spill.c ---- */

/* Moves pages until the job is as the goal says. Unless it fails with GRADD_ABORTED, nothing is
 * lost, and `paging->spill` says how far it got. */
gradd_code pager_spill(struct pager *pager, const struct spill *goal, gradd_error *error);

/* Reaches the goal with a new extent's pages, which are all zero and need not be written. */
gradd_code pager_add_extent(struct pager *pager, uint32_t extent, const struct spill *goal,
                            gradd_error *error);
/* Undoes that, even after a failure. `frames` is how many there were. */
void pager_drop_extent(struct pager *pager, uint32_t extent, uint32_t frames);

/* ---- loans.c ---- */

/* Checks every spilled page, and lists them for a trainer to map. `out` is for the caller to free.
 */
gradd_code pager_lend(struct pager *pager, struct spilled_run **out, uint32_t *count,
                      gradd_error *error);

/* Comes before any use of spilled pages. If a trainer has written some through the kernel's cache
 * and the disk refuses them, only this finds out. */
gradd_code pager_refresh(struct pager *pager, gradd_error *error);

/* ---- files.c ---- */

/* Takes a span of any of the job's files now, so that no later access finds the disk full. */
gradd_code file_reserve(int fd, struct span span, gradd_error *error);
/* Gives it back to the system. */
void file_discard(int fd, struct span span);
