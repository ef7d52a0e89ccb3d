/* A runner's GPU and what the job holds there: weights and gradients, which the trainer maps too,
 * and the state of the resident segments. The main thread only. */
#pragma once

#include "common/channel.h"
#include "daemon/runner/trainer.h"
#include "daemon/runner/work.h"

struct resident_state {
    struct gpu_block block;
    struct block_layout layout;
};

/* Zero it, and set the first four members. */
struct device {
    struct memory *memory;
    struct workers *workers;
    struct trainer *trainer;
    const struct work *work;

    struct gpu *gpu; /* null unless the job is pooled; the main thread has entered it */
    gpu_stream stream;
    gpu_event started, ended;
    struct gpu_table table;   /* of a step's pieces and sums */
    struct gpu_table staging; /* for rows and for sifting, from the first step with either */
    struct gpu_block shared[MAX_EXTENTS][REGION_STATE];
    int shared_fds[MAX_EXTENTS][REGION_STATE]; /* kept for the next trainer */
    /* The last command was an update, whose weights on the host may not be back in the pool. */
    bool owes_weights;
    struct resident_state segments[MAX_SEGMENTS];
    uint32_t resident, placed; /* as in jobs/residence.h */
};

/* Gives the trainer what it needs for a new extent on a GPU, whose tensors are in `memory->cuts`.
 * If it fails, nothing has changed. */
gradd_code device_add_extent(struct device *device, uint32_t index, gradd_error *error);

/* Gives the trainer of a resumed job an old extent's blocks. */
gradd_code device_share_extent(struct device *device, uint32_t index, gradd_error *error);

/* Returns the weights of `updated`, a slice of the last step, for a trainer that died first. */
void device_return_weights(struct device *device, const struct slice *updated);

/* COMMAND_TO_GPU, which stops early on a full GPU, and COMMAND_TO_HOST. */
gradd_code device_move_in(struct device *device, const struct move_command *move, uint32_t *reached,
                          gradd_error *error);
gradd_code device_move_out(struct device *device, const struct move_command *move,
                           gradd_error *error);

/* The device addresses of a resident slice. */
struct buffers device_buffers(const struct device *device, const struct slice *slice);
