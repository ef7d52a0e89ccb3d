/* A seeded tensor with its state and gradient. Each buffer is a heap block that ends with its last
 * element, so AddressSanitizer sees any overrun; one that is not needed is null. */
#pragma once

#include "kernels/kernels.h"
#include "tests/c/kernels/random.h"
#include "tests/c/kernels/recipes.h"

enum source { SOURCE_VALUES, SOURCE_ACCUMULATED, SOURCE_BOTH, SOURCE_COUNT };

/* Equal specs give equal tensors and equal series of gradients. */
struct tensor_spec {
    const struct recipe *recipe;
    enum dtype dtype, gradient_dtype;
    enum state_format format;
    enum source source;
    enum mix mix; /* any but MIX_ORDINARY fills the master and the state as well */
    size_t count;
    size_t misalignment; /* unused elements before each buffer */
    uint64_t seed;
};

struct tensor {
    struct tensor_spec spec;
    const struct rule *rule;
    struct hypers hypers;
    uint64_t random;
    void *weights, *master, *values;
    float *accumulated, *slots[RULE_MAX_SLOTS];
    void *small[RULE_MAX_SLOTS]; /* instead of `slots`, unless the format is STATE_FP32 */
    uint8_t *scales[RULE_MAX_SLOTS];
    float *sum;            /* written by tensor_exercise */
    float unscale, factor; /* 1 at first */
};

/* Sets the two dtypes and the source to one of their combinations. */
enum { COMBINATIONS = DTYPE_COUNT * DTYPE_COUNT * SOURCE_COUNT };
struct tensor_spec with_combination(struct tensor_spec spec, unsigned combination);

/* For messages. Valid until the next call. */
const char *spec_label(const struct tensor_spec *spec);

/* Comes with its first gradient. */
struct tensor tensor_new(struct tensor_spec spec);
void tensor_free(struct tensor *tensor);

void tensor_next_gradient(struct tensor *tensor);
struct gradient tensor_gradient(const struct tensor *tensor, size_t begin);

/* The elements of one of `scales`. */
size_t tensor_blocks(const struct tensor *tensor);

/* With small state, `begin` starts a block. */
void tensor_update_range(struct tensor *tensor, enum isa isa, uint64_t step, size_t begin,
                         size_t end);
void tensor_update(struct tensor *tensor, enum isa isa, uint64_t step);

/* The fp32 master that the last update left, decoded as proto/gradd.proto describes it. */
float tensor_master(const struct tensor *tensor, size_t i);

/* A hash of elements [begin, end) of every buffer. */
uint64_t tensor_hash(const struct tensor *tensor, size_t begin, size_t end);

/* Takes a new tensor through a few steps of every kernel, and hashes all that they produce. */
uint64_t tensor_exercise(struct tensor_spec spec, enum isa isa);
