/* Carries bytes of a job from member to member through the team's engine, wherever either keeps
 * them. Every member names every parcel, in the same order, and passes over those of others. Any
 * call can return TEAM_REGROUPS. The main thread only. */
#pragma once

#include "daemon/runner/device.h"
#include "daemon/runner/team/team.h"

/* Elements of one of a tensor's arrays; for a count, the one. If `buffer` is BUFFER_COUNT, bytes of
 * a record instead, at `bytes` in the members that send and receive them. */
struct parcel {
    uint32_t from, to;
    uint32_t tensor;
    enum buffer buffer;
    struct range range;
    char *bytes;
};

enum { COURIER_PARCELS = 256 };

struct courier {
    struct team *team;
    struct device *device;
    char *staging;
    uint64_t staged;      /* of this member's parcels */
    uint64_t size, count; /* of all members' since the last delivery */
    uint64_t deliveries;
    struct parcel awaited[COURIER_PARCELS];
    uint64_t awaited_at[COURIER_PARCELS];
    uint32_t awaited_count;
};

/* Right after a meeting. */
gradd_code courier_open(struct courier *courier, struct team *team, struct device *device,
                        gradd_error *error);
gradd_code courier_carry(struct courier *courier, struct parcel parcel, gradd_error *error);
/* Ends the exchange, whose `code` and `error` these are, and returns once all has been stored. It
 * follows a courier_open() that has failed too. */
gradd_code courier_close(struct courier *courier, gradd_code code, gradd_error *error);
