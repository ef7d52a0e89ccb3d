/* What a probe asks of a GPU, beyond gpu.h. */
#pragma once

#include "gpu/gpu.h"

struct gpu_flops {
    double fp32, bf16; /* without and with tensor cores */
};

/* The dense peaks at the highest clock, from the device's attributes. */
NEEDS_CUDA struct gpu_flops gpu_peak_flops(struct gpu *gpu);

/* Lets another GPU at the block. False, and no failure, if it has no direct way there. */
NEEDS_CUDA bool gpu_block_share(const struct gpu_block *block, const struct gpu *with);

/* As gpu_free_bytes(), but by NVML, so without a context, which takes memory itself. False if NVML
 * is missing, or does not know the GPU. One thread only. */
NEEDS_CUDA bool gpu_peek_free_bytes(const char *uuid, uint64_t *out);
