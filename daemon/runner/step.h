/* The step: inspect, decide, then accumulate or update. Called by the runner's main thread. */
#pragma once

#include "daemon/runner/gpu_pass.h"
#include "daemon/runner/rows/room.h"
#include "daemon/runner/rows/windows.h"

struct stepper {
    struct work *work;
    struct cpu_pass *cpu;
    struct device *device;
    const struct room_for_rows *room;
    struct windows *windows;
};

/* Carries out the control file's request, and leaves the decision and the progress there. If it
 * fails with anything but GRADD_ABORTED, nothing has changed. */
gradd_code stepper_step(const struct stepper *stepper, gradd_error *error);

/* If an earlier runner died while `committing`, finishes its step, from the very element at which
 * each of its workers stopped. */
gradd_code stepper_recover(const struct stepper *stepper, gradd_error *error);
