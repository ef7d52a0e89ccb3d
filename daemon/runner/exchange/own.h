/* A member's own gradients, as an exchange reads them. The main thread only, unless it says so. */
#pragma once

#include "daemon/runner/exchange/buckets.h"
#include "daemon/runner/exchange/wire.h"

struct load {
    const struct load_part *parts; /* the same tensors, in the same order, on every member */
    uint32_t count;
    const float *unscales; /* by member */
    /* If set, this member's gradients may change meanwhile. Each byte is then read once, and what
     * was read is added to its tensor's print here, to be compared with gradient_print(). */
    uint64_t *prints;
    const struct lossy_coding *coding; /* of the parts that are CARRY_LOSSY */
    const float *divisors;             /* by member; null for a mean */
};

struct own {
    const struct memory *memory;
    enum isa isa;
    const struct load *load;
    uint32_t index, members;
};

/* A window's sum goes as fp32, and a single gradient as it is. */
static inline bool own_sends_sums(const struct memory *memory) {
    return memory->config.accumulation_steps > 1;
}

static inline const struct tensor_record *part_tensor(const struct memory *memory,
                                                      const struct load_part *part) {
    return &memory->control->tensors[part->tensor];
}

static inline enum dtype own_dtype(const struct memory *memory, const struct load_part *part) {
    return own_sends_sums(memory) ? DTYPE_F32 : part_tensor(memory, part)->gradient_dtype;
}

/* What makes a member's own values its term of the mean. */
static inline float own_scale(const struct own *own, uint32_t member) {
    const float divisor = own->load->divisors ? own->load->divisors[member] : (float)own->members;
    return (own_sends_sums(own->memory) ? 1 : own->load->unscales[member]) / divisor;
}

/* Whether they can be read from the gradient's buffer, as often as need be. */
static inline bool own_is_in_place(const struct own *own, const struct load_part *part) {
    return part->ready && !own_sends_sums(own->memory) && !own->load->prints;
}

/* Writes a chunk of them, or its start. */
void own_pack(const struct own *own, const struct load_part *part, struct range chunk, void *out);

/* Fills "staged" of the parts that are, with this member's term of the mean and its residual. */
void own_stage(const struct own *own);

/* Any thread, unless sums or residuals are on a disk. */
uint64_t gradient_print(const struct memory *memory, const struct load_part *part);

enum { GRADIENT_SAMPLES = 32 };

static inline bool gradient_is_sampled(const struct job_control *control, uint32_t index) {
    return control->tensors[index].elements >= CHUNK_ELEMENTS && control->marks[index] & MARK_READY;
}

/* Its element. They are not on a grid, which could be one column. */
static inline uint64_t gradient_sample(const struct tensor_record *tensor, uint64_t number) {
    const uint64_t stride = tensor->elements / GRADIENT_SAMPLES;
    return number * stride + number * number * 7 % stride;
}

/* Whether so many of those are zero that the lossless codec would pay: in this step's gradient, or
 * in a GPU's pool in a recent one. */
bool gradient_looks_sparse(const struct memory *memory, uint32_t index);
