/* The step: inspect, decide, then accumulate or update. Called by the runner's main thread. */
#pragma once

#include "daemon/runner/gpu_pass.h"
#include "daemon/runner/matrices/matrices.h"
#include "daemon/runner/rows/room.h"
#include "daemon/runner/rows/windows.h"
#include "daemon/runner/team/team.h"

struct stepper {
    struct work *work;
    struct cpu_pass *cpu;
    struct device *device;
    const struct room_for_rows *room;
    struct windows *windows;
    struct team *team;
    struct matrices *matrices;
};

/* Carries out the control file's request, and leaves the decision and the progress there. If it
 * fails with anything but GRADD_ABORTED, nothing has changed; but after GRADD_PEER_LOST the
 * team may have committed the step, which the next stepper_join() then carries out. */
gradd_code stepper_step(const struct stepper *stepper, gradd_error *error);

/* COMMAND_JOIN, COMMAND_CATCH_UP and COMMAND_SYNC. */
gradd_code stepper_join(const struct stepper *stepper, gradd_error *error);
gradd_code stepper_catch_up(const struct stepper *stepper, const struct load_command *load,
                            gradd_error *error);
gradd_code stepper_sync(const struct stepper *stepper, const struct sync_command *sync,
                        gradd_error *error);

/* If an earlier runner died while `committing`, finishes its step, from the very element at which
 * each of its workers stopped. */
gradd_code stepper_recover(const struct stepper *stepper, gradd_error *error);
