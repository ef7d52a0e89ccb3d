/* Reading state that other ranks hold, without their trainers' help. Questions pass through the
 * coordinator, and a holder answers while its main thread rests or waits for the team. No step can
 * be committed without the asker, so all that it reads is of one step. The main thread only. */
#pragma once

#include "common/channel.h"
#include "daemon/runner/device.h"
#include "daemon/runner/team/member.h"

/* Around each wait for a command. `member` may be null, here and below. */
void asking_rest(struct member *member, struct device *device, bool resting);

/* Bytes of a held array, counted as if this rank held all of it. gradd has checked them. */
gradd_code asking_read(struct member *member, struct device *device, struct copy_command wanted,
                       char *out, gradd_error *error);
