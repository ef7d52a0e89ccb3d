#include "daemon/runner/checkpoint/set.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

static bool read_manifest(int directory, const struct entry *entry, struct manifest *out) {
    AUTO_CLOSE const int fd = openat(directory, entry->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd >= 0 && manifest_read(fd, entry->name, out, NULL) == GRADD_OK;
}

bool set_list(int directory, const struct manifest *manifest, struct set *out) {
    const uint64_t step = manifest->progress.completed_steps;
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    *out = (struct set){0};
    if (!directory_list(directory, &entries, &count) ||
        !(out->all = calloc(count + 1, sizeof *out->all)))
        return false;
    for (size_t i = 0; i < count && manifest->author.run; i++) {
        AUTO_MANIFEST struct manifest other = {0};
        if (entries[i].step == step && read_manifest(directory, &entries[i], &other) &&
            other.author.run == manifest->author.run && other.progress.completed_steps == step)
            out->all[out->count++] = (struct sibling){entries[i], other.author};
    }
    return true;
}

const struct sibling *set_choose(const struct set *set, uint32_t rank) {
    const struct sibling *lowest = NULL;
    for (const struct sibling *each = set->all; each < set->all + set->count; each++) {
        if (each->author.is_guest)
            continue;
        if (each->author.rank == rank)
            return each;
        if (!lowest || each->author.rank < lowest->author.rank)
            lowest = each;
    }
    return lowest;
}

/* Without the ".rankN" that all but rank 0 add to it. */
static size_t stem_length(const char *job, uint32_t rank) {
    char suffix[16];
    const size_t length = strlen(job);
    const size_t added = (size_t)snprintf(suffix, sizeof suffix, ".rank%u", rank);
    return rank && added < length && strcmp(job + length - added, suffix) == 0 ? length - added
                                                                               : length;
}

bool set_is_of_job(const struct manifest *manifest, const char *job, uint32_t rank) {
    const size_t length = stem_length(job, rank);
    return stem_length(manifest->job, manifest->author.rank) == length &&
           strncmp(manifest->job, job, length) == 0;
}

bool set_newest_author(int directory, const char *job, struct author *out) {
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    if (!directory_list(directory, &entries, &count))
        return false;
    for (size_t i = 0; i < count; i++) {
        AUTO_MANIFEST struct manifest manifest = {0};
        if (read_manifest(directory, &entries[i], &manifest) && strcmp(manifest.job, job) == 0) {
            *out = manifest.author;
            return true;
        }
    }
    return false;
}

static bool is_whole(const struct set *set) {
    for (uint32_t reached = 0, before; reached < WHOLE_HOLDING;) {
        before = reached;
        for (const struct sibling *each = set->all; each < set->all + set->count; each++)
            if (each->author.holding.begin <= reached)
                reached = max_u64(reached, each->author.holding.end);
        if (reached == before)
            return false;
    }
    return true;
}

uint64_t set_least_kept(int directory, const struct manifest *newest) {
    if (!newest->author.served &&
        (holds_all(newest->author.holding) || !holds_any(newest->author.holding)))
        return 0;
    AUTO_FREE struct entry *entries = NULL;
    size_t count;
    if (!directory_list(directory, &entries, &count))
        return UINT64_MAX;
    for (uint64_t i = 0, own = 0; i < count; i++) {
        AUTO_MANIFEST struct manifest manifest = {0};
        if (!read_manifest(directory, &entries[i], &manifest) ||
            strcmp(manifest.job, newest->job) != 0)
            continue;
        own++;
        struct set set;
        const bool whole = set_list(directory, &manifest, &set) && is_whole(&set);
        set_free(&set);
        if (whole)
            return max_u64(own, LEAST_KEPT_OF_A_SHARD);
    }
    return LEAST_KEPT_OF_A_SHARD; /* the others write to disks of their own */
}
