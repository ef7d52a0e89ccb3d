#include "daemon/runner/checkpoint/copy.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/crash.h"
#include "daemon/runner/checkpoint/set.h"
#include "daemon/runner/paging/pager.h"

enum {
    MOST_KEPT_OF_A_SHARD = 2 * LEAST_KEPT_OF_A_SHARD
}; /* with those that were written at exit */

static void name_copy(uint32_t peer, uint64_t step, char path[PATH_MAX]) {
    (void)snprintf(path, PATH_MAX, COPY_PATH_PREFIX "%s/step-%09" PRIu64,
                   relay_describe(peer).address, step);
}

static void add_failure(gradd_error *all, const gradd_error *one) {
    const bool first = all->code == GRADD_NOT_FOUND;
    error_set(all, GRADD_PEER_LOST, "%s%s%s", first ? "" : all->message, first ? "" : "; ",
              one->message);
}

static void show_progress(void *copy) { ((struct copy *)copy)->progress(); }

static gradd_code reserve(struct copy *copy, uint64_t size, gradd_error *error) {
    const struct span more = {copy->reserved, excess(round_up(size, PAGE_BYTES), copy->reserved)};
    copy->reserved += more.size;
    return relay_reserve(copy->at, more, show_progress, copy, error);
}

static void give_back(struct copy *copy) {
    if (copy->reserved)
        relay_discard(copy->at, (struct span){0, copy->reserved}, NULL);
    copy->reserved = 0;
}

static bool has_pages_at(const struct pager *pager, uint32_t peer) {
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        if (pager->peers[disk] == 1 + peer && pager->paging->spill.pages[disk])
            return true;
    return false;
}

/* A leftover must not replace the copy of a run that has gone on elsewhere. */
static gradd_code check_name_is_own(const struct copy *copy, gradd_error *error) {
    for (uint32_t peer = 0; peer < relay_peer_count(); peer++) {
        struct copy_label label;
        if (relay_describe(peer).may_lend &&
            relay_find(peer, (struct copy_steps){.yields = true}, &label, sizeof label, error) ==
                GRADD_ALREADY_EXISTS)
            return GRADD_ALREADY_EXISTS;
        copy->progress();
    }
    return GRADD_OK;
}

/* Of the highest step below `below`, on any peer that answers. */
static bool find_before(const struct copy *copy, uint64_t below, struct copy_label *out) {
    bool found = false;
    for (uint32_t peer = 0; below && peer < relay_peer_count(); peer++) {
        struct copy_label label;
        if (relay_describe(peer).may_lend &&
            relay_find(peer, (struct copy_steps){.below = below}, &label, sizeof label, NULL) ==
                GRADD_OK &&
            (!found || label.step > out->step)) {
            *out = label;
            found = true;
        }
        copy->progress();
    }
    return found;
}

/* A peer that does not answer is told again with the next copy. `spared` may be no peer. */
static void forget_all_but(const struct copy *copy, struct copy_steps kept, uint32_t spared) {
    for (uint32_t peer = 0; peer < relay_peer_count(); peer++) {
        if (peer != spared && relay_describe(peer).may_lend)
            relay_forget(peer, kept, NULL);
        copy->progress();
    }
}

/* Keeps a step that every rank has. What an abandoned run wrote of this step or later goes now, or
 * it could be taken for a part of the other ranks' new ones. */
static void prune_parts(struct copy *copy) {
    struct copy_label older;
    unsigned common = !copy->label.at_exit;
    for (unsigned all = 1; common < LEAST_KEPT_OF_A_SHARD && all < MOST_KEPT_OF_A_SHARD &&
                           find_before(copy, copy->kept.least, &older);
         all++) {
        copy->kept.least = older.step;
        common += !older.at_exit;
    }
    struct copy_steps meanwhile = copy->kept;
    if (find_before(copy, copy->label.step + 1, &older) && older.run == copy->label.run)
        meanwhile.below++;
    forget_all_but(copy, meanwhile, UINT32_MAX);
}

void copy_begin(struct copy *out, const struct pager *pager, struct copy_plan plan,
                void (*progress)(void)) {
    *out = (struct copy){.label = {.step = plan.step, .run = plan.run, .at_exit = plan.at_exit},
                         .kept = {plan.step, plan.step, .yields = plan.at_exit},
                         .page = malloc(PAGE_BYTES),
                         .progress = progress};
    if (!out->page) {
        (void)FAIL_NO_MEMORY(&out->failure);
        return;
    }
    if (plan.at_exit && check_name_is_own(out, &out->failure) != GRADD_OK)
        return;
    if (plan.is_part)
        prune_parts(out);
    error_set(&out->failure, GRADD_NOT_FOUND,
              "no peer lends RAM; give one memory.cross_node_pooling.pool_size_mb");
    arc4random_buf(&out->at.copy, sizeof out->at.copy);
    out->at.copy |= 1;
    const uint32_t peers = relay_peer_count();
    for (uint32_t turn = 0; turn < 2 * peers; turn++) {
        out->at.peer = turn < peers ? turn : turn - peers;
        if (has_pages_at(pager, out->at.peer) != (turn >= peers) ||
            !relay_describe(out->at.peer).may_lend)
            continue;
        gradd_error refusal;
        const gradd_code code = reserve(out, plan.size, &refusal);
        if (code == GRADD_OK) {
            out->failure.code = GRADD_OK;
            return;
        }
        add_failure(&out->failure, &refusal);
        if (code == GRADD_PEER_LOST) /* to ask again would only double the wait */
            out->reserved = 0;
        give_back(out);
        progress();
    }
}

/* The page that the last bytes were added to. */
static void flush(struct copy *copy) {
    const uint64_t start = (copy->size - 1) / PAGE_BYTES * PAGE_BYTES;
    if (reserve(copy, copy->size, &copy->failure) == GRADD_OK)
        relay_write(copy->at, (struct span){start, copy->size - start}, copy->page, &copy->failure);
    crash_point("checkpoint-copying");
    copy->progress();
}

void copy_append(struct copy *copy, const void *data, uint64_t size) {
    for (uint64_t done = 0; done < size && copy->failure.code == GRADD_OK;) {
        const uint64_t used = copy->size % PAGE_BYTES;
        const uint64_t count = min_u64(size - done, PAGE_BYTES - used);
        memcpy(copy->page + used, (const char *)data + done, count);
        done += count;
        copy->size += count;
        if (used + count == PAGE_BYTES)
            flush(copy);
    }
}

void copy_end_file(struct copy *copy) { copy->label.ends[copy->files++] = copy->size; }

bool copy_commit(struct copy *copy, char path[PATH_MAX]) {
    if (copy->failure.code == GRADD_OK && copy->size % PAGE_BYTES)
        flush(copy);
    copy->label.copy = copy->at.copy;
    copy->label.written = calendar_seconds();
    if (copy->failure.code == GRADD_OK)
        relay_commit(copy->at, copy->kept, &copy->label, sizeof copy->label, &copy->failure);
    if (copy->failure.code == GRADD_NOT_FOUND && copy->reserved) /* the lender was restarted */
        copy->failure.code = GRADD_PEER_LOST;
    if (copy->failure.code != GRADD_OK)
        return false;
    copy->reserved = 0;
    forget_all_but(copy, copy->kept, copy->at.peer);
    name_copy(copy->at.peer, copy->label.step, path);
    return true;
}

void copy_close(struct copy *copy) {
    give_back(copy);
    free(copy->page);
}

bool copy_find(struct job_control *control, uint64_t below, struct copy_label *label,
               char path[PATH_MAX], gradd_error *unasked) {
    bool found = false;
    error_set(unasked, GRADD_NOT_FOUND, "no peer has a copy of a checkpoint");
    for (uint32_t peer = 0; peer < relay_peer_count(); peer++) {
        if (!relay_describe(peer).may_lend)
            continue;
        struct copy_label own;
        gradd_error failure;
        const gradd_code code =
            relay_find(peer, (struct copy_steps){.below = below}, &own, sizeof own, &failure);
        if (code == GRADD_OK && (!found || own.written > label->written)) {
            *label = own;
            name_copy(peer, own.step, path);
            found = true;
        } else if (code != GRADD_OK && code != GRADD_NOT_FOUND) {
            add_failure(unasked, &failure);
        }
        atomic_fetch_add(&control->heartbeat, 1);
    }
    return found;
}

static struct {
    uint32_t peer;
    struct copy_label label;
} opened;

static int errno_of(gradd_code code) { return code == GRADD_NOT_FOUND ? ENOENT : EHOSTUNREACH; }

int copy_open(const char *path) {
    const char *dash = strrchr(path, '-');
    const uint64_t step = dash ? strtoull(dash + 1, NULL, 10) : 0;
    for (opened.peer = 0; opened.peer < relay_peer_count(); opened.peer++) {
        char own[PATH_MAX];
        name_copy(opened.peer, 0, own);
        if (strncmp(own, path, (size_t)(strrchr(own, '/') + 1 - own)) != 0)
            continue;
        const struct copy_steps among = {.below = step + 1};
        const gradd_code code =
            relay_find(opened.peer, among, &opened.label, sizeof opened.label, NULL);
        name_copy(opened.peer, opened.label.step, own);
        errno = code == GRADD_OK ? ENOENT : errno_of(code);
        return code == GRADD_OK && strcmp(own, path) == 0 ? COPY_DIRECTORY : -1;
    }
    errno = ENOENT;
    return -1;
}

int copy_open_file(const char *name) {
    int file = 0;
    while (file < DATA_FILES && strcmp(name, data_file_name(file)) != 0)
        file++;
    return COPY_DIRECTORY - 1 - file;
}

static struct span span_of(int fd) {
    const int file = COPY_DIRECTORY - 1 - fd;
    const uint64_t start = file ? opened.label.ends[file - 1] : 0;
    return (struct span){start, excess(opened.label.ends[file], start)};
}

void copy_stat(int fd, struct stat *out) {
    *out = (struct stat){
        .st_mode = S_IFREG, .st_ino = opened.label.copy, .st_size = (off_t)span_of(fd).size};
}

bool copy_read(int fd, void *data, uint64_t size, uint64_t offset) {
    const struct span file = span_of(fd);
    errno = ENODATA;
    if (offset > file.size || size > file.size - offset)
        return false;
    for (uint64_t done = 0; done < size;) {
        const uint64_t at = file.offset + offset + done;
        const struct span part = {at, min_u64(size - done, PAGE_BYTES - at % PAGE_BYTES)};
        const gradd_code code = relay_read((struct remote){opened.peer, opened.label.copy}, part,
                                           (char *)data + done, NULL);
        errno = errno_of(code);
        if (code != GRADD_OK)
            return false;
        done += part.size;
    }
    return true;
}
