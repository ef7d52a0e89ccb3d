/* What one step has to do: its tensors, as pieces for the CPU and pieces for the GPU. The main
 * thread fills it in, and any thread may then read it. */
#pragma once

#include "daemon/runner/exchange/buckets.h"
#include "daemon/runner/memory.h"
#include "daemon/runner/rows/rows.h"
#include "kernels/kernels.h"

/* The first two are the sparse manager's, and like PASS_INSPECT come before the decision. The last
 * two follow PASS_UPDATE, for one of Muon's matrices at a time. */
enum pass_kind {
    PASS_MOMENTS,
    PASS_ENCODE,
    PASS_INSPECT,
    PASS_ACCUMULATE,
    PASS_UPDATE,
    PASS_DIRECTION,
    PASS_DESCENT
};

static inline bool pass_is_decided(enum pass_kind kind) { return kind > PASS_INSPECT; }

/* A tensor's part in the step. */
struct part {
    const struct tensor_record *tensor;
    uint64_t step, accumulated; /* the tensor's counts, read once */
    bool ready;
    bool as_rows; /* its new gradient is `rows`, and not in its buffer */
    struct rows rows;
    bool reduced; /* its gradient is the ranks' mean, which `ready` and `accumulated` went into */
    bool sifted;  /* the sparse manager stands between its gradient and the update */
    uint64_t first_chunk; /* its place in `chunk_sums` */
};

struct piece {
    const struct part *part;
    const struct slice *slice; /* of a part that is `reduced`, only what this rank holds */
    uint64_t first_chunk;      /* the chunks of the pieces before it in its list */
    double *sums;              /* its place in `chunk_sums` */
};

struct pieces {
    struct piece *all;
    uint32_t count;
    uint64_t chunk_count;
};

/* Scratch that nothing depends on between steps. Zero it, and set `memory`. */
struct work {
    const struct memory *memory;
    struct part *parts;
    uint32_t part_count;
    struct slice *held;           /* by slice */
    struct load_part *load_parts; /* room for one of each tensor */
    struct pieces on_cpu, on_gpu;
    struct pieces rows_on_gpu;   /* of the parts `as_rows`, which `on_gpu` leaves out */
    uint64_t chunk_count;        /* of all three */
    double *chunk_sums;          /* in the tensors' order, wherever each is worked out */
    struct sifted_chunk *sifted; /* likewise, if the job has a sparse manager */
    /* The chunks of `on_cpu` that a worker claims at once. It depends on nothing but the pieces, so
     * the next runner finds each claim's journal. */
    uint64_t claim_chunks;
    float unscale;
    uint64_t update; /* the number that the step has among the job's updates, if it is one */
};

/* Makes room for every tensor in `memory->cuts`, so that no step allocates. */
gradd_code work_reserve(struct work *work, gradd_error *error);

/* Checks the tensors' counts, and copies them to the control file. */
gradd_code work_save_counts(const struct work *work, gradd_error *error);

/* Lists the tensors that have a gradient, from this step or from earlier in its window, by the
 * saved counts. The first `resident` segments go to the GPU. */
void work_gather(struct work *work, uint32_t resident);

/* Sets the tensors' counts to what follows the saved ones. It may be repeated. */
void work_finish(const struct work *work, enum step_action action);

/* The kernels' arguments, from `element` of a piece whose buffers start at these addresses. */
struct gradient work_gradient(const struct work *work, const struct piece *piece,
                              const struct buffers *buffers, uint64_t element);
struct update work_update(const struct work *work, const struct piece *piece,
                          const struct buffers *buffers, uint64_t element);
/* Where accumulation stores the gradient; null if the piece has nothing new. */
float *work_sum(const struct piece *piece, const struct buffers *buffers, uint64_t element);
