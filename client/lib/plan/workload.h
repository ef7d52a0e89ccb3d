/* The model, as far as its cost depends on it. A plain value but for its parts. Any thread. */
#pragma once

#include "common/settings.h"
#include "kernels/dtype.h"

enum { MAX_PARTS = 1024, MAX_REHEARSALS = 16 };

/* An amount that grows with the micro-batch. */
struct line {
    double fixed, each;
};

static inline double line_at(struct line line, double samples) {
    return line.fixed + line.each * samples;
}

/* A repeated block; or the first or the last part, which are what comes before and after those. */
struct part {
    double parameters, trainable; /* elements that are first used here */
    double borrowed;   /* those of the first part that are used here again, as tied weights are */
    double operations; /* these three are of forward and backward together */
    struct line flops, traffic;
    struct line saved;  /* bytes that forward leaves for backward */
    struct line output; /* those that remain of a block that is checkpointed */
    struct line
        working; /* the most that is alive beyond what it and the earlier parts have saved */
};

/* Real passes of the whole model on this node. */
struct rehearsal {
    uint64_t micro_batch, checkpointed;
    double compression_ratio;
    double seconds, peak_bytes;
};

enum model_device { MODEL_ANYWHERE, MODEL_ON_CPU, MODEL_ON_GPU };

struct workload {
    double parameters, trainable;
    uint64_t tensors, dtype, device;
    uint64_t layers, width, vocabulary, sequence; /* of a transformer; 0 to guess */
    uint64_t least_batch;
    double trainer_bytes;      /* of RAM that a trainer takes without the model */
    double resident_bytes;     /* that each trainer holds now, and that a plan counts as its own */
    double gpu_resident_bytes; /* the same, of its GPU */
    double frozen_size;        /* bytes of an element that does not train */
    double sparse_elements;    /* of gradients that are mostly zero */
    double touched_elements;   /* of those, by one sample */
    double adamw_elements;     /* that Muon leaves to AdamW */
    double matrix_scratch;     /* bytes in which Muon orthogonalises its largest matrix */
    bool guessed;
    uint32_t part_count, rehearsal_count; /* there are at least two parts */
    struct part *parts;
    struct rehearsal rehearsals[MAX_REHEARSALS];
};

static inline uint32_t block_count(const struct workload *model) { return model->part_count - 2; }

/* Takes "parts" and "rehearsals" out of the object. Call workload_free() even if it fails. */
gradd_code workload_read(json_t *object, struct workload *out, gradd_error *error);
void workload_free(struct workload *model);

/* Makes the parts of a transformer that has the model's parameters. */
gradd_code workload_guess(struct workload *model, gradd_error *error);
