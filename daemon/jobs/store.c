#include "daemon/jobs/store.h"

#include <stdio.h>
#include <string.h>
#include <systemd/sd-daemon.h>

#include "daemon/jobs/adoption.h"
#include "daemon/log.h"

/* A file is named "job.UID.GID.ID.INDEX". The owner is there, and not in the files, because the
 * owner can write those. The store keeps no order, so each has its index. */
struct stem {
    char text[80];
};

static struct stem stem_of(const struct job *job) {
    struct stem stem;
    int length = sprintf(stem.text, "job.%u.%u.", job->first_owner.uid, job->first_owner.gid);
    for (int i = 0; i < JOB_ID_SIZE; i++)
        length += sprintf(stem.text + length, "%02x", job->id[i]);
    return stem;
}

void store_keep(const struct job *job) {
    for (int i = 0; i < (int)job_file_count(job) && job->named; i++) {
        char message[160];
        (void)snprintf(message, sizeof message, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s.%d",
                       stem_of(job).text, i);
        const int result = sd_pid_notify_with_fds(0, false, message, &job->fds[i], 1);
        if (result < 0)
            log_event("cannot give job \"%s\" to systemd: %s", job->name, strerror(-result));
    }
}

static void drop(const char *stem, size_t count) {
    for (int i = 0; i < (int)count; i++)
        sd_notifyf(false, "FDSTOREREMOVE=1\nFDNAME=%s.%d", stem, i);
}

void store_drop(const struct job *job) {
    if (job->named)
        drop(stem_of(job).text, job_file_count(job));
}

/* Takes the files of the job that `names[first]` belongs to out of the list. Returns how many there
 * are before the first that is missing, and closes the others. */
static size_t gather(char **names, int count, int first, struct stem *stem, int fds[MOST_FILES]) {
    const int length = (int)(strrchr(names[first], '.') - names[first]);
    (void)snprintf(stem->text, sizeof stem->text, "%.*s", length, names[first]);
    size_t found = 0;
    for (int file = 0; file < MOST_FILES; file++) {
        char name[sizeof stem->text + 16];
        (void)snprintf(name, sizeof name, "%s.%d", stem->text, file);
        fds[file] = -1;
        for (int i = first; i < count; i++) {
            if (strcmp(names[i], name) != 0)
                continue;
            cleanup_close(&fds[file]);
            fds[file] = SD_LISTEN_FDS_START + i;
            *names[i] = '\0';
        }
        if (fds[file] >= 0 && found == (size_t)file)
            found++;
        else
            cleanup_close(&fds[file]);
    }
    return found;
}

static void recover(struct jobs *jobs, char **names, int count, int first) {
    struct stem stem;
    int fds[MOST_FILES];
    const size_t found = gather(names, count, first, &stem, fds);
    if (found < FILE_COUNT) {
        log_event("systemd kept only some files of %s; raise FileDescriptorStoreMax", stem.text);
        for (size_t i = 0; i < found; i++)
            close(fds[i]);
        drop(stem.text, MOST_FILES);
        return;
    }
    char *rest;
    struct caller owner = {.uid = (uid_t)strtoul(stem.text + strlen("job."), &rest, 10)};
    owner.gid = (gid_t)strtoul(rest + (*rest != '\0'), NULL, 10);
    struct job *job;
    gradd_error error;
    const gradd_code code = job_adopt(jobs, &owner, fds, found, &job, &error);
    /* A daemon with a larger pool, or a newer one, may still take it. */
    if (code != GRADD_OK && code != GRADD_RESOURCE_EXHAUSTED && code != GRADD_UNIMPLEMENTED)
        drop(stem.text, MOST_FILES);
}

void store_recover(struct jobs *jobs) {
    char **names = NULL;
    const int count = sd_listen_fds_with_names(true, &names);
    for (int i = 0; i < count; i++)
        if (strncmp(names[i], "job.", strlen("job.")) == 0)
            recover(jobs, names, count, i);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
}
