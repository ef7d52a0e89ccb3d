/* The tensors that Muon orthogonalises, and the scratch that they take. gradd charges by this, and
 * the runner allocates by it. Pure functions. */
#pragma once

#include "common/job_memory.h"

/* BLAS counts in 32 bits, and padding must fit too. */
#define MAX_MATRIX_SIDE (UINT64_C(1) << 30)

/* It is decided at the declaration, and never changes. */
static inline bool tensor_is_matrix(const struct rule *rule, const struct tensor_record *tensor) {
    return tensor->in_use >> BUFFER_SLOT & rule->matrix_slots;
}

static inline bool label_is_matrix(const struct tensor_label *label) {
    return label->dimensions == 2 && max_u64(label->shape[0], label->shape[1]) <= MAX_MATRIX_SIDE;
}

/* As BLAS sees the memory: the elements of a column are neighbours. That is usually the transpose
 * of the tensor, which makes no difference, since Newton-Schulz commutes with transposing. */
struct matrix_shape {
    uint64_t rows, columns;
};

static inline struct matrix_shape matrix_shape(const struct tensor_label *label) {
    return (struct matrix_shape){label->shape[label->order[1]], label->shape[label->order[0]]};
}

static inline uint64_t matrix_elements(struct matrix_shape shape) {
    return shape.rows * shape.columns;
}

/* Of its Gram matrix. */
static inline uint64_t matrix_side(struct matrix_shape shape) {
    return min_u64(shape.rows, shape.columns);
}

/* Rows and columns of zeros stay zero, and change no other element. */
static inline struct matrix_shape matrix_padded(struct matrix_shape shape,
                                                const struct gpu_config *config) {
    const uint64_t tile = config->tensor_cores ? config->tile_size : 1;
    return (struct matrix_shape){round_up(shape.rows, tile), round_up(shape.columns, tile)};
}

/* Offsets in the scratch: the iteration's two matrices and its two squares. A GPU also has the
 * direction in fp32 without padding, and its chunks' sums with their total behind them. */
struct matrix_layout {
    uint64_t matrices[2], gram, polynomial, direction, sums, size;
};

static inline struct matrix_layout matrix_layout(struct matrix_shape shape, uint64_t element_size,
                                                 uint64_t direction_elements) {
    enum { ALIGNMENT = 256 };
    const uint64_t matrix = round_up(matrix_elements(shape) * element_size, ALIGNMENT);
    const uint64_t square =
        round_up(matrix_side(shape) * matrix_side(shape) * element_size, ALIGNMENT);
    struct matrix_layout layout = {{0, matrix}, 2 * matrix, 2 * matrix + square, 0, 0, 0};
    layout.direction = layout.polynomial + square;
    layout.sums = layout.direction + round_up(direction_elements * sizeof(float), ALIGNMENT);
    layout.size =
        layout.sums + (divide_up(direction_elements, CHUNK_ELEMENTS) + 1) * sizeof(double);
    return layout;
}

static inline struct matrix_layout matrix_layout_on_cpu(struct matrix_shape shape) {
    return matrix_layout(shape, sizeof(float), 0);
}

static inline struct matrix_layout matrix_layout_on_gpu(struct matrix_shape shape,
                                                        const struct gpu_config *config) {
    return matrix_layout(matrix_padded(shape, config), config->tensor_cores ? 2 : sizeof(float),
                         matrix_elements(shape));
}

/* In bytes. A job's matrices take turns, so it has what the largest needs. */
struct matrix_scratch {
    uint64_t host, device;
};

/* A pooled matrix is multiplied on the GPU wherever its state is, and only passes through the host.
 */
static inline void matrix_scratch_add(struct matrix_scratch *scratch,
                                      const struct tensor_record *tensor,
                                      const struct tensor_label *label,
                                      const struct gpu_config *config) {
    const struct matrix_shape shape = matrix_shape(label);
    if (!tensor->held_count)
        return;
    if (tensor->home != HOME_POOL) {
        scratch->host = max_u64(scratch->host, matrix_layout_on_cpu(shape).size);
        return;
    }
    scratch->host = max_u64(scratch->host, tensor->elements * sizeof(float));
    scratch->device = max_u64(scratch->device, matrix_layout_on_gpu(shape, config).size);
}
