/* A stand-in for NVIDIA's driver that runs the real kernels on the host. It refuses whatever the
 * documentation forbids, and takes the least convenient course that it allows. To use it, put its
 * directory on LD_LIBRARY_PATH. Any thread may call it.
 *
 * A process reads these variables at its first call:
 *   GRADD_SIM_DIR             Required. Processes that name one directory share two devices.
 *   GRADD_SIM_NODE            Gives the devices other UUIDs, as another directory's should have.
 *   GRADD_SIM_MEMORY_MB       Of each device; 1024 by default. A context takes none of it.
 *   GRADD_SIM_SEED            Without it, work runs as late as it can: when a synchronisation
 *                             needs it, or bit by bit from the second cuEventQuery on. With it,
 *                             random work that is free to run also does so at every call.
 *   GRADD_SIM_IGNORE_WAITS    If 1, cuStreamWaitEvent does nothing.
 *   GRADD_SIM_SLOWDOWN        Multiplies the time between events, which is otherwise the host's
 *                             time for the work between them.
 *   GRADD_SIM_DRIVER_VERSION  As cuDriverGetVersion reports it, such as 11080.
 *   GRADD_SIM_MAJOR           The compute capability; 9 by default.
 *   GRADD_SIM_FAIL            "CALL ERROR [SKIP]", such as "cuMemCreate 2 1": after SKIP good
 *                             ones, the next such call returns that error, once in each process.
 *   CUDA_VISIBLE_DEVICES      Indices or UUIDs.
 *
 * Files in GRADD_SIM_DIR:
 *   fail.PID   Write it to do what GRADD_SIM_FAIL does, to one process that may be running. It is
 *              removed when the call has failed.
 *   launches   Gets a line "PID KERNEL" for each launch.
 *
 * An error that CUDA documents as sticky, such as 700, lasts as long as the process; only calls
 * that free something work after it. A kernel's or a copy's bad access is such an error, and is
 * explained on stderr. Unmapping or unpinning memory under a queued copy aborts.
 *
 * It cannot show races within a kernel, pages that are replaced while pinned, or a host access to
 * device memory at the moment that another thread runs a kernel on it. */
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)

/* Lets CPU tensors pose as GPU tensors in this process: the host may touch device memory, any host
 * address serves as a device address, and the null stream's work runs at once, with all that it
 * waits for. Call it before any other use of the driver. */
void gradd_sim_pose(void);

/* This process's count of `what`:
 *   "launches"
 *   "pinned_bytes"      at present
 *   "copy_streams"      non-null streams that have run a copy between host and device
 *   "uploaded_bytes"    by copies that have run
 *   "downloaded_bytes"  likewise */
uint64_t gradd_sim_count(const char *what);

#pragma GCC visibility pop
