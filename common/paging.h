/* The part of a job's memory (job_memory.h) that says what of it is on disk.
 *
 * The state region is cut into pages. A page is at home in the region, or it is spilled: it then
 * lies at the same offset of one of the job's disk files, and is a hole in the region. The runner
 * works on a spilled page in a frame. Frames and the page table follow struct job_control in the
 * control file, which grows to hold them when the first page is spilled.
 *
 * Invariants:
 * - A page's bytes are in its frame while `dirty` names it, and otherwise where the table says.
 * Frames outlive a runner, so a page can be written in place: a write that is cut short is
 * repeated.
 * - A page on disk matches its checksum, unless it is `unchecked`.
 * - gradd decides how many pages each disk has. The runner decides which, and alone reads the
 * table. */
#pragma once

#include <stdatomic.h>

#include "common/bounds.h"
#include "common/util.h"

/* Large enough for a disk's full speed, and small enough that a dozen frames are cheap. */
#define PAGE_BYTES MIB

enum {
    MAX_PAGES = 1 << 22, /* of a region; what lies beyond them stays at home */
    /* A worker needs at most two pages of each of six arrays at once. */
    LEAST_FRAMES = 12,
    MOST_FRAMES = 256,
    SHELVED_FRAMES = 2, /* for a last checkpoint */
};

/* Bytes of a disk file that are locked with F_OFD_SETLK: see memory/disk.h and paging/files.c. */
enum { DISK_HOLDER_LOCK, DISK_RUNNER_LOCK };
/* And the byte of a region that a trainer locks for reading, for as long as it maps that. */
enum { MAPPING_LOCK = 2 };

/* For a job that may take `room` pages of RAM, and has `state` pages that can leave. A frame takes
 * the place of a page at home, unless all leave anyway: then it has enough to keep a disk busy. */
static inline uint64_t frames_for(uint64_t room, uint64_t state, bool all_leave) {
    enum { DEEP_QUEUE = 64 };
    const uint64_t share = max_u64(room / 16, all_leave ? min_u64(room / 4, DEEP_QUEUE) : 0);
    return max_u64(LEAST_FRAMES, min_u64(min_u64(share, state / 8), MOST_FRAMES));
}

struct spill {
    uint64_t pages[MAX_DISKS]; /* by the job's own numbers for its disk files */
    uint32_t frames;
    /* The job has no trainer: its gradients are dropped, and its weights may be spilled too. */
    uint32_t shelved;
};

static inline uint64_t spill_pages(const struct spill *spill) {
    uint64_t pages = 0;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        pages += spill->pages[disk];
    return pages;
}

/* What the trainer may do with the state, which stays where it is for as long. */
enum loan { LOAN_NONE, LOAN_READ, LOAN_WRITE };

struct paging {
    /* gradd's. */
    uint32_t movable; /* the trainer asks for a loan before it touches the state */
    uint32_t loan;
    uint64_t scratch[1 + MAX_DISKS]; /* bytes, in the gradients' region and in each disk file */
    /* The runner's. */
    struct spill spill;
    uint64_t weights_origin;     /* where the weights' region starts in the disk files */
    uint32_t dirty[MOST_FRAMES]; /* by frame: 1 + its page's number, or 0 */
    uint32_t failed_disk;        /* 1 + the one that refused the last move, or 0 */
    uint32_t viewed; /* the peer levels whose pages are in the job's own files, as a bit mask */
    _Atomic uint32_t suspended;
    char suspension[512]; /* why */
};

/* An entry of the table. The state's pages have the first MAX_PAGES, and the weights' the next. */
struct page {
    uint64_t checksum; /* XXH3 */
    uint8_t place;     /* 0 at home; else 1 + its disk */
    uint8_t unchecked; /* the trainer may have written it */
};

/* Spilled bytes of the state region. */
struct spilled_run {
    uint64_t offset, size;
    uint64_t disk;
};

enum { MAX_SPILLED_RUNS = 1 << 15 }; /* each is a mapping of the trainer's */
