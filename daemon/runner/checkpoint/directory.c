#include "daemon/runner/checkpoint/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "common/crash.h"

#define PREFIX "checkpoint-"
#define INFIX "-step-"
#define PARTIAL_PREFIX ".checkpoint-partial-"
#define DIGITS "0123456789"
enum { MOST_DIGITS = 18, RANDOM_DIGITS = 16, MOST_TRIES = 100 };
enum { OPEN_DIRECTORY = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

/* Some file systems cannot sync a directory, and say so. */
static bool sync_directory(int directory) { return fsync(directory) == 0 || errno == EINVAL; }

int directory_make(const char *path) {
    const int found = open(path, OPEN_DIRECTORY);
    if (found >= 0 || errno != ENOENT)
        return found;
    char partway[PATH_MAX + 1];
    (void)snprintf(partway, sizeof partway, "%s/", path);
    for (char *slash = partway; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(partway, 0777) == 0) {
            AUTO_CLOSE const int made = open(partway, OPEN_DIRECTORY);
            AUTO_CLOSE const int parent = made < 0 ? -1 : openat(made, "..", OPEN_DIRECTORY);
            if (parent >= 0 && !sync_directory(parent))
                return -1;
        } else if (errno != EEXIST) {
            return -1;
        }
        *slash = '/';
    }
    return open(path, OPEN_DIRECTORY);
}

static bool leads_to(int from, const char *path, int flags, int fd) {
    struct stat named;
    struct stat opened;
    return fstatat(from, path, &named, flags) == 0 && fstat(fd, &opened) == 0 &&
           named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

bool directory_is(int directory, const char *path) {
    return leads_to(AT_FDCWD, path, 0, directory);
}

static void close_listing(DIR **listing) {
    if (*listing)
        closedir(*listing);
}
#define AUTO_LISTING __attribute__((cleanup(close_listing)))

static DIR *open_listing(int directory) {
    const int fd = openat(directory, ".", OPEN_DIRECTORY);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        cleanup_close(&fd);
    return listing;
}

/* The text after a word and a number; null if it does not start so. */
static const char *skip_numbered(const char *text, const char *word) {
    if (!text || strncmp(text, word, strlen(word)) != 0)
        return NULL;
    const size_t digits = strspn(text + strlen(word), DIGITS);
    return digits && digits <= MOST_DIGITS ? text + strlen(word) + digits : NULL;
}

static bool parse_name(const char *name, struct entry *out) {
    const char *rest = skip_numbered(skip_numbered(name, PREFIX), INFIX);
    if (!rest || *rest)
        return false;
    out->serial = strtoull(name + strlen(PREFIX), NULL, 10);
    out->step = strtoull(strrchr(name, '-') + 1, NULL, 10);
    memcpy(out->name, name, (size_t)(rest - name) + 1);
    return true;
}

static int newest_first(const void *first, const void *second) {
    const struct entry *a = first;
    const struct entry *b = second;
    return a->serial == b->serial ? strcmp(b->name, a->name) : a->serial < b->serial ? 1 : -1;
}

bool directory_list(int directory, struct entry **out, size_t *count) {
    *out = NULL;
    *count = 0;
    AUTO_LISTING DIR *listing = open_listing(directory);
    if (!listing)
        return false;
    size_t room = 0;
    for (const struct dirent *found; errno = 0, (found = readdir(listing));) {
        if (*count == room) {
            struct entry *entries = reallocarray(*out, room = 2 * room + 16, sizeof *entries);
            if (!entries)
                return false;
            *out = entries;
        }
        *count += parse_name(found->d_name, *out + *count);
    }
    if (errno)
        return false;
    if (*count)
        qsort(*out, *count, sizeof **out, newest_first);
    return true;
}

static void name_at_random(char name[ENTRY_NAME_SIZE]) {
    uint64_t random = (uint64_t)(monotonic_seconds() * 1e9);
    (void)!getrandom(&random, sizeof random, 0);
    (void)snprintf(name, ENTRY_NAME_SIZE, PARTIAL_PREFIX "%016" PRIx64, random);
}

static bool is_partial_name(const char *name) {
    const size_t prefix = strlen(PARTIAL_PREFIX);
    return strncmp(name, PARTIAL_PREFIX, prefix) == 0 && strlen(name) == prefix + RANDOM_DIGITS &&
           strspn(name + prefix, DIGITS "abcdef") == RANDOM_DIGITS;
}

/* The lock is on a file, because NFS shows a directory's to no other machine. */
static bool open_and_lock(struct partial *partial, const char *name) {
    partial->fd = openat(partial->parent, name, OPEN_DIRECTORY | O_NOFOLLOW);
    if (partial->fd < 0)
        return false;
    partial->lock = openat(partial->fd, MANIFEST_FILE,
                           O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
    if (partial->lock < 0 || flock(partial->lock, LOCK_EX | LOCK_NB) != 0)
        return false;
    /* The lock's last holder may have published it, or removed it. */
    const bool is_there = leads_to(partial->parent, name, AT_SYMLINK_NOFOLLOW, partial->fd) &&
                          leads_to(partial->fd, MANIFEST_FILE, AT_SYMLINK_NOFOLLOW, partial->lock);
    errno = ENOENT;
    return is_there;
}

void partial_close(struct partial *partial) {
    if (*partial->name && partial->fd >= 0) {
        for (enum data_file file = 0; file < DATA_FILES; file++)
            unlinkat(partial->fd, data_file_name(file), 0);
        unlinkat(partial->fd, MANIFEST_FILE, 0);
    }
    cleanup_close(&partial->lock); /* first, because NFS keeps a name for an open file */
    cleanup_close(&partial->fd);
    if (*partial->name)
        unlinkat(partial->parent, partial->name, AT_REMOVEDIR);
    *partial = (struct partial){partial->parent, -1, -1, ""};
}

bool partial_create(struct partial *out, int directory) {
    *out = (struct partial){directory, -1, -1, ""};
    for (unsigned tries = 0; tries < MOST_TRIES; tries++) {
        char name[ENTRY_NAME_SIZE];
        name_at_random(name);
        if (mkdirat(directory, name, 0777) != 0)
            return false;
        const bool locked = open_and_lock(out, name);
        if (locked || (errno != ENOENT && errno != EWOULDBLOCK)) {
            memcpy(out->name, name, sizeof name);
            return out->lock >= 0; /* where nobody can lock, nobody sweeps */
        }
        partial_close(out); /* another job's sweep came between */
    }
    errno = EBUSY;
    return false;
}

void directory_sweep(int directory) {
    AUTO_LISTING DIR *listing = open_listing(directory);
    for (const struct dirent *found; listing && (found = readdir(listing));) {
        struct partial partial = {directory, -1, -1, ""};
        if (is_partial_name(found->d_name) && open_and_lock(&partial, found->d_name))
            memcpy(partial.name, found->d_name, strlen(found->d_name) + 1);
        partial_close(&partial);
    }
}

/* Without the flag, which some file systems lack, only an empty directory can be replaced. */
static bool rename_within(int directory, const char *from, const char *to) {
    return renameat2(directory, from, directory, to, RENAME_NOREPLACE) == 0 ||
           (errno == EINVAL && renameat(directory, from, directory, to) == 0);
}

static bool name_next(int directory, uint64_t step, struct entry *out) {
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    if (!directory_list(directory, &entries, &count))
        return false;
    char name[2 * ENTRY_NAME_SIZE];
    (void)snprintf(name, sizeof name, PREFIX "%06" PRIu64 INFIX "%09" PRIu64,
                   count ? entries->serial + 1 : 1, step);
    errno = EOVERFLOW;
    return parse_name(name, out);
}

bool partial_publish(struct partial *partial, uint64_t step, struct entry *out) {
    if (!sync_directory(partial->fd))
        return false;
    crash_point("checkpoint-synced");
    for (unsigned tries = 0; tries < MOST_TRIES; tries++) {
        if (!name_next(partial->parent, step, out))
            return false;
        if (rename_within(partial->parent, partial->name, out->name)) {
            *partial->name = '\0';
            crash_point("checkpoint-renamed");
            return sync_directory(partial->parent);
        }
        if (errno != EEXIST && errno != ENOTEMPTY)
            return false;
    }
    return false;
}

static bool has_other_files(int checkpoint) {
    AUTO_LISTING DIR *listing = open_listing(checkpoint);
    const char *const known[] = {".", "..", MANIFEST_FILE, data_file_name(WEIGHTS_FILE),
                                 data_file_name(STATE_FILE)};
    for (const struct dirent *found; listing && (found = readdir(listing));) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strcmp(found->d_name, known[i]) != 0)
            i++;
        if (i == COUNT_OF(known))
            return true;
    }
    return !listing;
}

/* Two users' jobs can have the same name. */
static bool is_prunable(int directory, const char *name, const char *job, uid_t owner) {
    AUTO_CLOSE const int fd = openat(directory, name, OPEN_DIRECTORY | O_NOFOLLOW);
    AUTO_MANIFEST struct manifest manifest = {0};
    struct stat info;
    return fd >= 0 && fstat(fd, &info) == 0 && info.st_uid == owner && !has_other_files(fd) &&
           manifest_read(fd, name, &manifest, NULL) == GRADD_OK && strcmp(manifest.job, job) == 0;
}

static void remove_checkpoint(int directory, const char *name) {
    char hidden[ENTRY_NAME_SIZE];
    name_at_random(hidden);
    if (!rename_within(directory, name, hidden))
        return;
    crash_point("checkpoint-pruning");
    directory_sweep(directory);
}

void directory_prune(int directory, const char *job, const struct entry *newest, uint64_t kept,
                     void (*progress)(void)) {
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    struct stat own;
    if (fstatat(directory, newest->name, &own, 0) != 0 ||
        !directory_list(directory, &entries, &count) || count <= kept)
        return;
    uint64_t seen = 1;
    for (size_t i = 0; i < count; i++) {
        if (entries[i].serial < newest->serial &&
            is_prunable(directory, entries[i].name, job, own.st_uid) && ++seen > kept)
            remove_checkpoint(directory, entries[i].name);
        progress();
    }
}
