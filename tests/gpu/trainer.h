/* A trainer with its own CUDA stream and memory. Whatever it does to its job on the GPU, it also
 * does to a twin on the CPU, which is the reference. Its GPU work is only ever queued, so libgradd
 * has to wait for it. */
#pragma once

#include "tests/c/kernels/recipes.h"
#include "tests/gpu/node.h"

enum arrangement {
    POOLED,    /* with all of the update on the GPU, if the state fits */
    SPLIT,     /* with half of it */
    OFFLOADED, /* by gradd_job_options.offload */
    RELEASED,  /* by gpu.release_gradients */
    AUTOMATIC, /* no setting at all */
    ARRANGEMENTS,
};

#define FOR_EACH_ARRANGEMENT(name) for (enum arrangement name = 0; (name) < ARRANGEMENTS; (name)++)

enum { SEGMENT = 8192, MOST_TENSORS = 64 };

struct plan {
    enum arrangement arrangement;
    const struct recipe *recipe; /* null for AdamW */
    const char *name;
    int device;
    bool never_offload;
    const char *gpu;      /* a JSON object of gpu.* settings, which override the arrangement's */
    const char *settings; /* a JSON object for both jobs */
    const char *own_settings; /* and one that is not for the twin */
};

struct shape {
    uint64_t elements;
    gradd_dtype dtype, gradient_dtype; /* 0 for float32, and for the same */
    uint32_t group;                    /* 0 or 1 */
};

/* Ends at END_OF_MODEL. */
extern const struct shape mixed_model[]; /* every dtype, and sizes around every boundary */
extern const struct shape plain_model[]; /* PLAIN_SEGMENTS whole segments of float32 */
enum { PLAIN_SEGMENTS = 8, PLAIN_BYTES = PLAIN_SEGMENTS * SEGMENT * 4 };
#define END_OF_MODEL                                                                               \
    { .elements = UINT64_MAX }

struct trainer {
    gradd_job *job, *twin;
    const char *name;
    const gradd_gpu *facts;
    int device;
    gpu_stream stream, reader;
    uint64_t random;
    uint32_t count;
    struct held {
        bool on_gpu;
        char *weights, *gradient;
        struct gpu_block own; /* of an offloaded declaration, kept by its first tensor */
    } tensors[MOST_TENSORS];
    char *staging; /* pinned */
    uint64_t staged;
    struct trainer *next;
};

/* Without tensors. */
struct trainer *trainer_open(struct plan plan);
/* With mixed_model, or another. */
struct trainer *trainer_start(struct plan plan);
struct trainer *trainer_start_with(struct plan plan, const struct shape *model);
/* Does not close the jobs. */
void trainer_free(struct trainer *trainer);
void trainers_free(void);
/* Checks the weights and the state, closes the jobs and frees the trainer. */
void trainer_finish(struct trainer *trainer);

pid_t trainer_runner(const struct trainer *trainer);
/* The share of the elements whose state is on the GPU. */
double trainer_share(const struct trainer *trainer);

void trainer_set(struct trainer *trainer, uint32_t group, const char *name, double value);

/* Declares in the job alone, and then in the twin, with random weights. */
gradd_code trainer_ask(struct trainer *trainer, const struct shape *model, bool on_gpu);
void trainer_adopt(struct trainer *trainer, const struct shape *model, bool on_gpu);
void trainer_declare(struct trainer *trainer, const struct shape *model, bool on_gpu);

gradd_buffer buffer_of(const gradd_job *job, uint32_t tensor, const char *name);

/* `name` is "weights" or "gradient". The first gives it new values; the second changes one. */
void trainer_randomise(struct trainer *trainer, uint32_t tensor, const char *name);
void trainer_poke(struct trainer *trainer, uint32_t tensor, const char *name, uint64_t element,
                  float value);

/* With release_gradients, this then overwrites the gradient on the GPU. */
void trainer_offer(struct trainer *trainer, uint32_t tensor);
/* Offers a new gradient with `add`. */
void trainer_add(struct trainer *trainer, uint32_t tensor);
/* Makes and offers each gradient, last to first. */
void trainer_backward(struct trainer *trainer);

/* Binds, and steps the job; and then the twin, if that has worked. */
gradd_code trainer_step(struct trainer *trainer, gradd_step step);
/* Each step with a backward before it, and trainer_check() after it. */
void trainer_train(struct trainer *trainer, unsigned steps, gradd_step step);

bool trainer_has_same_weights(struct trainer *trainer);
/* The weights and the progress, with the norm. */
void trainer_check(struct trainer *trainer);
/* Fetches it first. */
void trainer_check_state(struct trainer *trainer);
