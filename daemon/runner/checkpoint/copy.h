/* A checkpoint's copy in a peer's RAM: its three files end to end, and a label that says where each
 * ends. It knows nothing of what they hold. */
#pragma once

#include <sys/stat.h>

#include "daemon/runner/checkpoint/manifest.h"
#include "daemon/runner/relay.h"

enum { COPY_FILES = DATA_FILES + 1 }; /* the manifest is the last */

struct copy_label {
    uint64_t copy;
    uint64_t step, run;
    uint64_t at_exit; /* so the other ranks may have none of that step */
    double written;   /* by the writer's calendar */
    uint64_t ends[COPY_FILES];
};

/* ---- Writing: the writer's thread ---- */

/* After a failure, which is kept here, the functions do nothing. So a lost peer never costs the
 * checkpoint on disk. */
struct copy {
    struct remote at;
    struct copy_label label;
    struct copy_steps kept; /* the older copies that stay */
    unsigned files;
    uint64_t size, reserved;
    char *page;
    void (*progress)(void);
    gradd_error failure; /* GRADD_NOT_FOUND if no peer lends anything */
};

struct copy_plan {
    uint64_t size; /* of the data files */
    uint64_t step, run;
    bool at_exit;
    bool is_part; /* of use only with the other ranks' copies of that step */
};

/* On the first peer that has room for it; one that has pages of the job comes
 * last, since both would be lost together. One at exit fails if a later job has taken the name
 * over. Close it even after a failure. */
void copy_begin(struct copy *out, const struct pager *pager, struct copy_plan plan,
                void (*progress)(void));
void copy_append(struct copy *copy, const void *data, uint64_t size);
void copy_end_file(struct copy *copy);
/* Makes it the job's newest copy, ends those that it makes needless, and returns whether that
 * worked. */
bool copy_commit(struct copy *copy, char path[PATH_MAX]);
/* Gives its room back, unless it has been committed. */
void copy_close(struct copy *copy);

/* ---- Reading: the main thread. One copy is open at a time. ---- */

/* The last written of the job's copies; with `below`, of those below that step. Whether or not
 * there is any, `unasked` gets GRADD_PEER_LOST if a peer could not be asked, and otherwise
 * GRADD_NOT_FOUND. */
bool copy_find(struct job_control *control, uint64_t below, struct copy_label *label,
               char path[PATH_MAX], gradd_error *unasked);

/* The open copy and its files have numbers that stand in for fds (input.h), and need no closing. */
enum { COPY_DIRECTORY = -2 };
static inline bool copy_has_fd(int fd) { return fd <= COPY_DIRECTORY; }

/* As open(), openat(), fstat() and input_read(). */
int copy_open(const char *path);
int copy_open_file(const char *name);
void copy_stat(int fd, struct stat *out);
bool copy_read(int fd, void *data, uint64_t size, uint64_t offset);
