/* Choosing the checkpoint to resume from. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/runner/checkpoint/checkpoint.h"
#include "daemon/runner/checkpoint/directory.h"
#include "daemon/runner/checkpoint/input.h"
#include "daemon/runner/checkpoint/saved.h"

static bool is_another_users(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && info.st_uid != geteuid();
}

/* Of `out->path`. GRADD_NOT_FOUND if it does not count. One whose manifest is damaged could be any
 * job's, so it does. */
static gradd_code examine(struct device *device, bool own, struct found_checkpoint *out,
                          gradd_error *error) {
    AUTO_SAVED struct saved saved;
    const gradd_code code = saved_open(&saved, device, out->path, error);
    const char *job = saved.manifest.job;
    if (own && (job ? strcmp(job, device->memory->control->description.name) != 0
                    : code == GRADD_PERMISSION_DENIED && is_another_users(out->path)))
        return GRADD_NOT_FOUND;
    if (code != GRADD_OK && access(out->path, F_OK) != 0 && errno == ENOENT)
        return GRADD_NOT_FOUND; /* pruned since it was listed */
    TRY(code);
    TRY(saved_verify(&saved, false, error));
    out->completed_steps = saved.manifest.progress.completed_steps;
    out->record_size = saved.manifest.record.size;
    return GRADD_OK;
}

/* Even if it has lost a file. Any one of the names alone could be another program's. */
static bool is_checkpoint(int directory) {
    unsigned files = faccessat(directory, MANIFEST_FILE, F_OK, 0) == 0;
    for (enum data_file file = 0; file < DATA_FILES; file++)
        files += faccessat(directory, data_file_name(file), F_OK, 0) == 0;
    return files >= 2;
}

/* By their names alone. Returns how many are left. */
static size_t keep_wanted(struct entry *entries, size_t count, struct find_command wanted) {
    size_t kept = 0;
    bool any_is_new_enough = false;
    for (size_t i = 0; i < count; i++) {
        const uint64_t step = strtoull(strrchr(entries[i].name, '-') + 1, NULL, 10);
        if (wanted.below_steps && step >= wanted.below_steps)
            continue;
        any_is_new_enough |= step >= wanted.least_steps;
        entries[kept++] = entries[i];
    }
    return any_is_new_enough ? kept : 0;
}

static gradd_code none(const char *directory, gradd_error *error) {
    return FAIL(error, GRADD_NOT_FOUND, "there is no checkpoint to load in %.600s; check the path",
                directory);
}

gradd_code checkpoint_find(struct device *device, const char *directory, struct find_command wanted,
                           struct found_checkpoint *out, gradd_error *error) {
    checkpoint_wait();
    AUTO_CLOSE const int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    if (fd < 0 && errno == ENOENT)
        return none(directory, error);
    if (fd < 0 || !directory_list(fd, &entries, &count)) {
        const gradd_code code = input_unreadable(directory, "", error);
        return FAIL(error, code, "%s; check the path", error->message);
    }
    const bool is_itself = !count && is_checkpoint(fd);
    count = keep_wanted(entries, count, wanted);
    gradd_error skipped = {.code = GRADD_OK};
    for (size_t i = 0; i < count + is_itself; i++) {
        (void)snprintf(out->path, sizeof out->path, "%s%s%s", directory, is_itself ? "" : "/",
                       is_itself ? "" : entries[i].name);
        const gradd_code code = examine(device, wanted.own, out, error);
        memcpy(out->skipped, skipped.message, sizeof out->skipped);
        if (code == GRADD_OK || code == GRADD_UNIMPLEMENTED || code == GRADD_RESOURCE_EXHAUSTED)
            return code;
        if (code != GRADD_NOT_FOUND)
            error_set(&skipped, code, "%s%s%s", skipped.message, skipped.code ? "; " : "",
                      error->message);
    }
    if (skipped.code == GRADD_OK)
        return none(directory, error);
    return FAIL(
        error, skipped.code,
        "found no whole checkpoint: %.900s; restore a copy, or move it away to start afresh",
        skipped.message);
}
