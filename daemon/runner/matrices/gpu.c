#include "daemon/runner/matrices/gpu.h"

#include <stdio.h>

#include "kernels/muon.h"

/* How many are queued between signs of life. */
enum { MATRICES_AT_ONCE = 16 };

/* Of a matrix, in the scratch. */
struct places {
    struct cuda_matrix edges;
    char *matrices[2], *gram, *polynomial;
    double *sums;
};

static struct places places_of(const struct device *device, const struct tensor_label *label) {
    const struct gpu_config *config = &device->memory->config.gpu;
    const struct matrix_shape shape = matrix_shape(label);
    const struct matrix_shape padded = matrix_padded(shape, config);
    const struct matrix_layout layout = matrix_layout_on_gpu(shape, config);
    char *base = device->matrix_scratch.base;
    double *sums = (double *)(base + layout.sums);
    return (struct places){
        {
            .plain = (float *)(base + layout.direction),
            .padded = base + layout.matrices[0],
            .dtype = config->tensor_cores ? DTYPE_BF16 : DTYPE_F32,
            .rows = shape.rows,
            .columns = shape.columns,
            .padded_rows = padded.rows,
            .padded_columns = padded.columns,
            .chunk_sums = sums,
            .divisor = (float *)(sums + divide_up(matrix_elements(shape), CHUNK_ELEMENTS)),
        },
        {base + layout.matrices[0], base + layout.matrices[1]},
        base + layout.gram,
        base + layout.polynomial,
        sums,
    };
}

/* As torch.optim.Muon does it: each sum is made in fp32, with its addend, and rounded once. Returns
 * where the result is. */
static char *iterate(struct device *device, const struct places *places,
                     struct newton_schulz iteration) {
    const enum dtype dtype = places->edges.dtype;
    const uint64_t rows = places->edges.padded_rows;
    const uint64_t columns = places->edges.padded_columns;
    const uint64_t side = min_u64(rows, columns);
    const bool wide = side == rows;
    const struct gpu_factor gram = {places->gram, false};
    const struct gpu_factor polynomial = {places->polynomial, false};
    for (unsigned step = 0; step < iteration.steps; step++) {
        const struct gpu_factor x = {places->matrices[step % 2], false};
        const struct gpu_factor transposed = {x.start, true};
        char *next = places->matrices[(step + 1) % 2];
        gpu_multiply(device->products, (struct gpu_product){places->gram, wide ? x : transposed,
                                                            wide ? transposed : x, side, side,
                                                            wide ? columns : rows, dtype, 1, 0});
        gpu_copy(device->gpu, device->stream, places->polynomial, places->gram,
                 side * side * dtype_size(dtype));
        gpu_multiply(device->products,
                     (struct gpu_product){places->polynomial, gram, gram, side, side, side, dtype,
                                          iteration.c, iteration.b});
        gpu_copy(device->gpu, device->stream, next, x.start, rows * columns * dtype_size(dtype));
        gpu_multiply(device->products,
                     (struct gpu_product){next, wide ? polynomial : x, wide ? x : polynomial, rows,
                                          columns, side, dtype, 1, iteration.a});
    }
    return places->matrices[iteration.steps % 2];
}

static bool is_pooled_matrix(const struct memory *memory, uint32_t index) {
    const struct tensor_record *tensor = &memory->control->tensors[index];
    return tensor->home == HOME_POOL && tensor_is_matrix(memory->rule, tensor);
}

static gradd_code open_products(struct device *device, gradd_error *error) {
    struct memory *memory = device->memory;
    const struct gpu_config *config = &memory->config.gpu;
    TRY(gpu_products_open(device->gpu, device->stream, device->trainer->process, &device->products,
                          error));
    (void)snprintf(memory->gpu_multiplier, sizeof memory->gpu_multiplier,
                   "cuBLAS %d on %s, in %s with tiles of %u",
                   gpu_products_version(device->products), gpu_info(device->gpu)->name,
                   config->tensor_cores ? "bf16" : "fp32",
                   config->tensor_cores ? (unsigned)config->tile_size : 1);
    return GRADD_OK;
}

/* The old scratch stays if there is no room for the new. */
static gradd_code grow_scratch(struct device *device, uint64_t size, gradd_error *error) {
    if (size <= device->matrix_scratch.size)
        return GRADD_OK;
    struct gpu_block larger = {0};
    TRY(gpu_block_create(device->gpu, size, &larger, NULL, error));
    gpu_block_free(device->gpu, &device->matrix_scratch);
    device->matrix_scratch = larger;
    gpu_fill(device->gpu, device->stream, larger.base, 0, larger.size);
    return GRADD_OK;
}

gradd_code matrices_reserve_on_gpu(struct device *device, uint32_t extent, gradd_error *error) {
    const struct memory *memory = device->memory;
    const struct job_control *control = memory->control;
    const uint32_t count = memory->cuts.count.tensors;
    struct matrix_scratch scratch = {0};
    bool any = false;
    for (uint32_t i = 0; i < count; i++) {
        if (!is_pooled_matrix(memory, i))
            continue;
        matrix_scratch_add(&scratch, &control->tensors[i], &control->labels[i],
                           &memory->config.gpu);
        any = true;
    }
    if (!any)
        return GRADD_OK;
    if (!device->products)
        TRY(open_products(device, error));
    TRY(grow_scratch(device, scratch.device, error));
    TRY(gpu_table_reserve(
        device->gpu, &device->matrix_pieces,
        (2 * (uint64_t)memory->cuts.count.slices + count) * sizeof(struct cuda_piece), error));
    /* cuBLAS loads a kernel at its first use, and by the first step the GPU may be full. */
    for (uint32_t i = control->extents[extent].first_tensor; i < count; i++) {
        if (!is_pooled_matrix(memory, i) || !control->tensors[i].held_count)
            continue;
        const struct places places = places_of(device, &control->labels[i]);
        iterate(device, &places, (struct newton_schulz){1, 1, 1, .steps = 1});
        gpu_stream_finish(device->gpu, device->stream);
        atomic_fetch_add(&memory->control->heartbeat, 1);
    }
    return gpu_check(device->gpu, error);
}

void matrices_leave_gpu(struct device *device) {
    gpu_products_close(device->products);
    device->products = NULL;
    device->memory->gpu_multiplier[0] = '\0';
    gpu_block_free(device->gpu, &device->matrix_scratch);
    gpu_table_free(device->gpu, &device->matrix_pieces);
}

/* A matrix's rows of the table, which no other matrix of the step overwrites. */
struct passes {
    struct cuda_pass direction, descent, norm;
};

static struct passes upload_passes(struct gpu_turns *turns, const struct matrix *matrix,
                                   const struct places *places) {
    struct device *device = turns->device;
    const uint32_t count = matrix->on_gpu.count;
    const uint64_t chunks = matrix->on_gpu.chunk_count;
    struct cuda_piece *rows = (struct cuda_piece *)device->matrix_pieces.host + turns->pieces;
    struct cuda_piece *there =
        (struct cuda_piece *)device->matrix_pieces.device.base + turns->pieces;
    for (uint32_t i = 0; i < count; i++) {
        const struct piece *piece = &matrix->on_gpu.all[i];
        const struct buffers buffers = device_buffers(device, piece->slice);
        const struct update update = work_update(device->work, piece, &buffers, 0);
        float *direction = places->edges.plain + piece->slice->first;
        rows[i] = rows[count + i] =
            (struct cuda_piece){muon_direction_update(update, direction), NULL,
                                piece->slice->first / CHUNK_ELEMENTS, piece->slice->count};
        rows[count + i].update =
            muon_descent(&update, matrix->hypers, matrix->label->shape, direction);
    }
    const uint32_t last = 2 * count;
    const uint64_t elements = matrix_elements(matrix_shape(matrix->label));
    rows[last] =
        (struct cuda_piece){{.gradient.accumulated = places->edges.plain}, NULL, 0, elements};
    gpu_upload(device->gpu, device->stream, there, rows, (last + 1) * sizeof *rows);
    turns->pieces += last + 1;
    return (struct passes){
        {there, count, chunks, NULL, device->memory->control->decision.factor},
        {there + count, count, chunks, NULL, 1},
        {there + last, 1, divide_up(elements, CHUNK_ELEMENTS), places->sums, 0},
    };
}

gradd_code matrix_update_on_gpu(struct gpu_turns *turns, const struct matrix *matrix,
                                gradd_error *error) {
    struct device *device = turns->device;
    struct gpu *gpu = device->gpu;
    const struct memory *memory = device->memory;
    const struct newton_schulz iteration = muon_iteration(matrix->hypers);
    struct places places = places_of(device, matrix->label);
    const struct passes passes = upload_passes(turns, matrix, &places);
    const uint64_t elements = matrix_elements(matrix_shape(matrix->label));
    const uint64_t resident = matrix->on_cpu.count ? matrix->on_cpu.all[0].slice->first : elements;
    const uint64_t host_bytes = (elements - resident) * sizeof(float);

    gpu_update(gpu, device->stream, memory->rule, (enum state_format)memory->config.state_format,
               passes.direction);
    TRY(cpu_pass_run_matrix(turns->cpu, PASS_DIRECTION, matrix->on_cpu, turns->host_scratch,
                            error));
    if (turns->cpu->abandoned)
        return GRADD_OK;
    gpu_upload(gpu, device->stream, places.edges.plain + resident, turns->host_scratch + resident,
               host_bytes);

    places.edges.eps = iteration.eps;
    gpu_sum_squares(gpu, device->stream, passes.norm);
    gpu_pad_matrix(gpu, device->stream, places.edges);
    places.edges.padded = iterate(device, &places, iteration);
    gpu_unpad_matrix(gpu, device->stream, places.edges);

    gpu_update(gpu, device->stream, rule_find("sgd"), STATE_FP32, passes.descent);
    gpu_download(gpu, device->stream, turns->host_scratch + resident, places.edges.plain + resident,
                 host_bytes);
    if (++turns->matrices % MATRICES_AT_ONCE == 0 || host_bytes)
        TRY(matrices_finish_on_gpu(turns, error));
    return cpu_pass_run_matrix(turns->cpu, PASS_DESCENT, matrix->on_cpu, turns->host_scratch,
                               error);
}

gradd_code matrices_finish_on_gpu(struct gpu_turns *turns, gradd_error *error) {
    struct device *device = turns->device;
    gpu_stream_finish(device->gpu, device->stream);
    atomic_fetch_add(&device->memory->control->heartbeat, 1);
    return gpu_check(device->gpu, error);
}
