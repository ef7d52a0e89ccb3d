/* A runner's GPU and what the job holds there: weights and gradients, which the trainer maps too,
 * and the state of the resident segments. The main thread only. */
#pragma once

#include "common/channel.h"
#include "daemon/runner/trainer.h"
#include "daemon/runner/work.h"
#include "gpu/products.h"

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
    struct gpu_table staging; /* for rows, sifting or payloads, from the first step with any */
    /* Muon's (matrices/gpu.h). */
    struct gpu_products *products;
    struct gpu_block matrix_scratch;
    struct gpu_table matrix_pieces;
    /* A team's (transit.h). */
    struct gpu_table transit, notes;
    struct gpu_block snapshot, payloads;
    bool seeks_zeros;               /* in gradients, which the lossless codec would leave out */
    uint32_t sampled;               /* the tensors whose gradients `notes` has samples of */
    const struct load_part **parts; /* by tensor */
    uint64_t moves;                 /* of the state, which leave "reduced" behind */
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

/* Fails if it has a GPU, and that has failed. It waits for nothing. */
gradd_code device_check(const struct device *device, gradd_error *error);

/* Returns the weights that it owes, for a trainer that has not seen the step to its end. */
gradd_code device_return_weights(struct device *device, gradd_error *error);

/* COMMAND_TO_GPU, which stops early on a full GPU, and COMMAND_TO_HOST. */
gradd_code device_move_in(struct device *device, const struct move_command *move, uint32_t *reached,
                          gradd_error *error);
gradd_code device_move_out(struct device *device, const struct move_command *move,
                           gradd_error *error);

/* The device address of a pooled tensor's weights or gradient. */
char *device_shared(const struct device *device, uint32_t tensor, enum buffer buffer);

/* The device addresses of a pooled slice. Unless it is resident, it has only those two. */
struct buffers device_buffers(const struct device *device, const struct slice *slice);
