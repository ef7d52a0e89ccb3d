/* A job's trainer, as its runner sees it: the door, and a GPU job's signals. */
#pragma once

#include "common/announcement.h"
#include "common/job_memory.h"
#include "common/signals.h"

/* Zero it, and set `control` and `process`. */
struct trainer {
    struct job_control *control;
    pid_t process;
    struct signals *signals;
};

/* Maps the signals. The main thread only, like the next three. */
gradd_code trainer_prepare(struct trainer *trainer, gradd_error *error);

/* Reads the door up to the next announcement, and returns the number of its tensors: 0 if there is
 * none yet, and -1 if the trainer has gone. */
int trainer_read_door(struct announcement *out);

/* The last file that has come through the door, which the caller closes; -1 if none has. */
int trainer_take_proof(void);

/* Sends the files of an extent's two blocks. */
gradd_code trainer_send(const int *blocks, gradd_error *error);

/* Waits until the trainer's GPU is done and has delivered this many segments. False if the trainer
 * has given up or died. Any thread. */
bool trainer_await(const struct trainer *trainer, uint32_t segments);
