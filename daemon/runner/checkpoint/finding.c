/* Choosing the checkpoint to resume from. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/servers.h"
#include "daemon/runner/checkpoint/checkpoint.h"
#include "daemon/runner/checkpoint/copy.h"
#include "daemon/runner/checkpoint/directory.h"
#include "daemon/runner/checkpoint/input.h"
#include "daemon/runner/checkpoint/supply.h"

static bool is_another_users(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && info.st_uid != geteuid();
}

static double written_at(const char *path) {
    struct stat info;
    return stat(path, &info) == 0
               ? (double)info.st_mtim.tv_sec + (double)info.st_mtim.tv_nsec * 1e-9
               : 0;
}

/* A checkpoint takes the place of ranks that have a whole step only if it was written since. One
 * that is older, whatever its step, is of a run that they have gone back from. */
static bool is_outdated(const struct device *device, struct find_command wanted, double written) {
    const struct team_record *team = &device->memory->control->team;
    const bool whole =
        team->outlook.situation == GRADD_LEVEL || team->outlook.situation == GRADD_UNEVEN;
    return wanted.own && wanted.least_steps && team->joined && whole &&
           written <= team->outlook.newest_at;
}

struct search {
    struct device *device;
    int directory;
    bool own;
    uint32_t rank;
    /* The set that was last looked at, and the one of it to load. */
    uint64_t run, step;
    struct entry chosen;
};

/* Replicas can go on from each other's checkpoints, and slices can be cut from them. */
static bool is_own(const struct search *search, const struct manifest *manifest) {
    const struct memory *memory = search->device->memory;
    const char *job = memory->control->description.name;
    return strcmp(manifest->job, job) == 0 ||
           (job_exchanges(&memory->config) && set_is_of_job(manifest, job, search->rank));
}

static bool is_chosen(struct search *search, const struct manifest *manifest, const char *name) {
    if (manifest->author.is_guest)
        return false;
    if (!manifest->author.run || manifest->author.rank == search->rank)
        return true;
    if (search->run != manifest->author.run || search->step != manifest->progress.completed_steps) {
        AUTO_SET struct set set;
        const struct sibling *chosen =
            set_list(search->directory, manifest, &set) ? set_choose(&set, search->rank) : NULL;
        if (!chosen)
            return true;
        search->run = manifest->author.run;
        search->step = manifest->progress.completed_steps;
        search->chosen = chosen->entry;
    }
    return strcmp(name, search->chosen.name) == 0;
}

/* Of `out->path`, which is the entry `name`, or else the directory itself. GRADD_NOT_FOUND if it
 * does not count. One whose manifest is damaged could be any job's, so it does. */
static gradd_code examine(struct search *search, const char *name, struct found_checkpoint *out,
                          gradd_error *error) {
    AUTO_SUPPLY struct supply supply;
    const gradd_code code = supply_open(&supply, search->device, out->path, error);
    struct saved *saved = &supply.base.saved;
    if (search->own &&
        (saved->manifest.job ? !is_own(search, &saved->manifest)
                             : code == GRADD_PERMISSION_DENIED && is_another_users(out->path)))
        return GRADD_NOT_FOUND;
    if (code != GRADD_OK && !path_is_of_copy(out->path) && access(out->path, F_OK) != 0 &&
        errno == ENOENT)
        return GRADD_NOT_FOUND; /* pruned since it was listed */
    TRY(code);
    if (name && !is_chosen(search, &saved->manifest, name))
        return GRADD_NOT_FOUND;
    TRY(saved_verify(saved, false, error));
    out->completed_steps = saved->manifest.progress.completed_steps;
    out->record_size = saved->manifest.record.size;
    out->run = saved->manifest.author.run;
    /* Ranks that are not fresh will give up their jobs for it, and share the state out anew. */
    const struct team_record *team = &search->device->memory->control->team;
    const bool for_new_jobs = search->own && team->joined && team->outlook.situation != GRADD_FRESH;
    if (team_guests(&search->device->memory->config.team)) { /* which load the same, unasked */
        out->holding = (struct holding){0, WHOLE_HOLDING};
        return supply_check(&supply, out->holding, error);
    }
    if (!for_new_jobs || !path_is_of_copy(out->path)) /* a renumbered rank's has another shard */
        TRY(supply_check(&supply, team_holding(team), error));
    out->holding = for_new_jobs ? supply_extent(&supply) : team_holding(team);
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
        const uint64_t step = entries[i].step;
        if (wanted.below_steps && step >= wanted.below_steps)
            continue;
        any_is_new_enough |= step >= wanted.least_steps;
        entries[kept++] = entries[i];
    }
    return any_is_new_enough ? kept : 0;
}

static uint32_t own_rank(const struct device *device) {
    const struct team_record *team = &device->memory->control->team;
    return team->joined ? team->place.rank : 0;
}

static gradd_code none(const char *directory, gradd_error *error) {
    return FAIL(error, GRADD_NOT_FOUND, "there is no checkpoint to load in %.600s; check the path",
                directory);
}

static gradd_code find_on_disk(struct device *device, const char *directory,
                               struct find_command wanted, struct found_checkpoint *out,
                               gradd_error *error) {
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
    struct search search = {device, fd, wanted.own, .rank = own_rank(device)};
    gradd_error skipped = {.code = GRADD_OK};
    for (size_t i = 0; i < count + is_itself; i++) {
        (void)snprintf(out->path, sizeof out->path, "%s%s%s", directory, is_itself ? "" : "/",
                       is_itself ? "" : entries[i].name);
        if (is_outdated(device, wanted, written_at(out->path)))
            continue;
        const gradd_code code = examine(&search, is_itself ? NULL : entries[i].name, out, error);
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

/* As on disk, the newest is the last written: a run may have gone back to an earlier step. */
static bool is_newer(const struct copy_label *copy, const struct found_checkpoint *found) {
    return copy->step > found->completed_steps && copy->written > written_at(found->path);
}

/* `code`, `out` and `error` say what the disk has. */
static gradd_code consider_copy(struct device *device, struct find_command wanted, gradd_code code,
                                struct found_checkpoint *out, gradd_error *error) {
    struct copy_label label;
    struct found_checkpoint copy = {0};
    gradd_error failure;
    if (copy_find(device->memory->control, wanted.below_steps, &label, copy.path, &failure) &&
        label.step >= wanted.least_steps && !is_outdated(device, wanted, label.written) &&
        (code != GRADD_OK || is_newer(&label, out))) {
        gradd_error damage;
        struct search search = {device, -1, .own = true, .rank = own_rank(device)};
        const gradd_code outcome = examine(&search, NULL, &copy, &damage);
        if (outcome == GRADD_OK) {
            if (code != GRADD_NOT_FOUND)
                memcpy(copy.skipped, code == GRADD_OK ? out->skipped : error->message,
                       sizeof copy.skipped);
            *out = copy;
            code = GRADD_OK;
        } else if (outcome != GRADD_NOT_FOUND) {
            error_set(&failure, outcome, "%s", damage.message);
        }
    }
    if (failure.code == GRADD_NOT_FOUND)
        return code;
    if (code == GRADD_OK) {
        const size_t used = strlen(out->skipped);
        (void)snprintf(out->skipped + used, sizeof out->skipped - used,
                       "%sa peer may have a newer one, but %.900s", used ? "; " : "",
                       failure.message);
    }
    return code == GRADD_NOT_FOUND ? FAIL(error, failure.code, "%s", failure.message) : code;
}

gradd_code checkpoint_find(struct device *device, const char *directory, struct find_command wanted,
                           struct found_checkpoint *out, gradd_error *error) {
    checkpoint_wait();
    const gradd_code code =
        *directory ? find_on_disk(device, directory, wanted, out, error)
                   : FAIL(error, GRADD_NOT_FOUND, "no peer has a copy of its checkpoint");
    if (!wanted.own || !device->memory->config.checkpoint_interval || code == GRADD_UNIMPLEMENTED)
        return code;
    return consider_copy(device, wanted, code, out, error);
}

bool checkpoint_has_overtaken(struct device *device) {
    const struct job_control *control = device->memory->control;
    const char *directory = device->memory->config.checkpoint_dir;
    AUTO_CLOSE const int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    if (fd < 0 || !directory_list(fd, &entries, &count))
        return false;
    const struct search search = {device, fd, true, .rank = control->team.place.rank};
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        char path[PATH_MAX + ENTRY_NAME_SIZE];
        (void)snprintf(path, sizeof path, "%s/%s", directory, entry->name);
        AUTO_CLOSE const int own = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        AUTO_MANIFEST struct manifest manifest = {0};
        gradd_error ignored;
        if (entry->step > control->progress.completed_steps &&
            written_at(path) > control->progress.reached_at &&
            manifest_read(own, path, &manifest, &ignored) == GRADD_OK && is_own(&search, &manifest))
            return true;
    }
    return false;
}

static bool find_author_of_copy(const struct memory *memory, struct author *out) {
    struct copy_label label;
    char path[PATH_MAX];
    gradd_error error;
    AUTO_MANIFEST struct manifest manifest = {0};
    if (!memory->config.checkpoint_interval ||
        !copy_find(memory->control, 0, &label, path, &error) || copy_open(path) != COPY_DIRECTORY ||
        manifest_read(COPY_DIRECTORY, path, &manifest, &error) != GRADD_OK)
        return false;
    *out = manifest.author;
    return true;
}

void checkpoint_want_holding(const struct memory *memory) {
    const struct job_description *job = &memory->control->description;
    struct team_record *team = &memory->control->team;
    if (team->holding_is != HOLDING_OPEN || !job->named || !memory->config.team.sharding)
        return;
    AUTO_CLOSE const int fd =
        open(memory->config.checkpoint_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct author author;
    if (((fd >= 0 && set_newest_author(fd, job->name, &author)) ||
         find_author_of_copy(memory, &author)) &&
        author.sharded && author.world_size == team->place.world_size) {
        team->holding = author.holding;
        team->holding_is = HOLDING_WANTED;
    }
}
