/* How ranks meet: each leaves a file for each call, and reads all of the others'. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>

#include "tests/sim/nccl/parts.h"

struct name {
    char text[NCCL_UNIQUE_ID_BYTES + 64];
};

static struct name name_of(const struct ncclComm *comm, uint64_t number, int rank, bool whole) {
    struct name name;
    (void)snprintf(name.text, sizeof name.text, "%.*s.%" PRIu64 ".%d%s", NCCL_UNIQUE_ID_BYTES,
                   comm->id.internal, number, rank, whole ? "" : ".part");
    return name;
}

struct round *round_begin(struct ncclComm *comm, enum call call, uint64_t size, int root) {
    struct round *round = malloc(sizeof *round);
    if (!round)
        die("the host is out of memory");
    *round =
        (struct round){comm, comm->rounds++, .terms = {size, call, root, comm->ranks, comm->tree}};
    return round;
}

static bool post(struct round *round, const void *own) {
    const struct ncclComm *comm = round->comm;
    const struct name part = name_of(comm, round->number, comm->rank, false);
    const struct iovec pieces[] = {{&round->terms, sizeof round->terms},
                                   {(void *)own, round->terms.size}};
    AUTO_CLOSE const int fd = open(part.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return writev(fd, pieces, 2) == (ssize_t)(sizeof round->terms + round->terms.size) &&
           rename(part.text, name_of(comm, round->number, comm->rank, true).text) == 0;
}

static bool collect(const struct round *round, int rank, char *out) {
    struct terms terms;
    const struct iovec pieces[] = {{&terms, sizeof terms}, {out, round->terms.size}};
    AUTO_CLOSE const int fd =
        open(name_of(round->comm, round->number, rank, true).text, O_RDONLY | O_CLOEXEC);
    if (readv(fd, pieces, 2) < (ssize_t)sizeof terms)
        return false;
    if (memcmp(&terms, &round->terms, sizeof terms) != 0)
        die("ranks differ in their call, or in its count, root or algorithm");
    return true;
}

void *round_meet(struct round *round, const void *own) {
    const struct ncclComm *comm = round->comm;
    if (round->stuck || !(round->posted = round->posted || post(round, own)))
        return NULL;
    for (int rank = 0; rank < comm->ranks; rank++)
        if (access(name_of(comm, round->number, rank, true).text, F_OK) != 0)
            return NULL;
    char *all = malloc(round->terms.size * comm->ranks);
    if (!all)
        die("the host is out of memory");
    for (int rank = 0; rank < comm->ranks; rank++) {
        if (!collect(round, rank, all + rank * round->terms.size)) {
            free(all);
            return NULL;
        }
    }
    if (round->number) /* all have posted this one, so all have read the last */
        unlink(name_of(comm, round->number - 1, comm->rank, true).text);
    return all;
}
