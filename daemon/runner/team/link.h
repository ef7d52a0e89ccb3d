/* A TCP connection between a member and its coordinator, as messages that never block.
 *
 * A member says HELLO, and then ARRIVAL at each meeting. Once every member has arrived, each gets
 * all that they brought, as a VERDICT. A MEMBERSHIP comes instead if the members have changed or an
 * exchange has failed, and ENDED is the last. Numbers are little-endian. One thread at a time. */
#pragma once

#include <sys/socket.h>

#include "common/error.h"
#include "common/team_record.h"

/* Rises with any change to these messages, to what members bring, or to the collectives. The first
 * two fields of HELLO, and ENDED, stay as they are. */
enum { TEAM_PROTOCOL = 4 };

enum message_kind {
    MESSAGE_HELLO = 1,  /* struct hello */
    MESSAGE_ENDED,      /* why, as text */
    MESSAGE_BEAT,       /* either way, a sign of life: struct beat */
    MESSAGE_ARRIVAL,    /* the epoch, and what the member brings */
    MESSAGE_FAILURE,    /* the epoch whose exchange has failed; then as LEAVING, if it gives up */
    MESSAGE_LEAVING,    /* why, as text that follows "rank N" */
    MESSAGE_MEMBERSHIP, /* struct membership */
    MESSAGE_VERDICT,    /* for each member, a 64-bit size and that many bytes, padded to 8 */
    MESSAGE_OFFER,      /* these three are in offers.h */
    MESSAGE_ROUND,
    MESSAGE_WITHDRAWAL, /* the epoch; and back, once no round can follow */
    MESSAGE_QUESTION,   /* these two: a struct envelope, and anything for one other member */
    MESSAGE_ANSWER,
    MESSAGE_ADMISSION, /* the epoch, which is to end with the latecomers let in */
};

struct envelope {
    uint32_t rank;   /* whom it is for, or from the coordinator on, whom it is from */
    uint32_t number; /* the asker's, which the answer repeats */
};

struct hello {
    uint8_t secret[TEAM_SECRET_SIZE];
    uint32_t protocol;
    uint32_t rank, world_size;
    uint32_t late; /* it asks to be let in, should its rank have been left out */
};

/* Of the sender's rank. */
struct beat {
    uint8_t irreplaceable; /* its job has memory on a GPU, and so ends with this runner */
};

struct membership {
    uint64_t epoch;  /* 0 while a member is missing */
    uint64_t agreed; /* as in struct roll, for a member that has missed a verdict */
    uint32_t count;
    uint32_t ranks[MAX_RANKS];
    /* The coordinator's node as other nodes reach it; empty if none does. */
    char outer_address[INET6_ADDRSTRLEN];
};

struct message {
    uint32_t kind, size;
    const char *data;
};

struct queue {
    char *bytes;
    size_t begin, end, room;
};

/* Zero it, and set `fd` to -1. */
struct link {
    int fd;
    bool broken;    /* nothing more will come, or go */
    size_t longest; /* of the messages that it takes */
    struct queue in, out;
};

enum { LONGEST_HELLO = 1024, LONGEST_MESSAGE = 256 << 20 };

/* Takes over a socket that does not block. */
void link_open(struct link *link, int fd, size_t longest);
void link_close(struct link *link);

/* A message is its start and then parts of that many bytes in all. It leaves at link_flush(). */
void link_begin(struct link *link, enum message_kind kind, size_t size);
void link_add(struct link *link, const void *data, size_t size);
void link_flush(struct link *link);
/* All three. */
void link_send(struct link *link, enum message_kind kind, const void *data, size_t size);

/* The next whole message, valid until the next call. */
bool link_receive(struct link *link, struct message *out);

static inline bool beat_says_irreplaceable(struct message beat) {
    return beat.size == sizeof(struct beat) && ((const struct beat *)beat.data)->irreplaceable;
}

/* What to poll for. */
short link_events(const struct link *link);

/* Sets this end's address, and returns whether it is not a loopback one. */
bool link_address(const struct link *link, char address[INET6_ADDRSTRLEN]);

/* Seconds in which this process has run, so that a node that was suspended blames no peer. Zero it
 * at first, and read it at least every TICK_MS. */
struct clock {
    double read_at, now;
};

enum { TICK_MS = 100 };

/* A link closes when a runner dies, and its successor has peer_timeout to come. If there can be
 * none, only the same runner can be back, after a reset on the way, and it dials at once. */
enum { REDIAL_SECONDS = 3 };
#define LOST_FOR_GOOD "has lost its runner and its memory on the GPU, or could not connect again"

double clock_read(struct clock *clock);

/* How often to give a sign of life. */
static inline double beat_interval(double peer_timeout) {
    return peer_timeout < 5 ? peer_timeout / 5 : 1;
}
