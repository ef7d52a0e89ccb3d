/* The settings of compressed exchange (docs/slow-links.md). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Those after METHOD_NONE lose something, or may. */
enum compression_method {
    METHOD_LOSSLESS,
    METHOD_NONE,
    METHOD_BF16,
    METHOD_INT8,
    METHOD_THRESHOLD,
    METHOD_TOP_K,
    METHOD_BLOCK,
    METHOD_AUTO,
};

enum compression_values { VALUES_AUTO, VALUES_FP32, VALUES_BF16, VALUES_INT8, VALUES_2BIT };

struct compression_config {
    uint64_t method, values;
    uint64_t warmup_steps;
    uint64_t dense_below; /* 0 for "auto" */
    double density, residual_decay;
};

static inline const char *compression_method_name(enum compression_method method) {
    static const char *const names[] = {"lossless",  "none",  "bf16",  "int8",
                                        "threshold", "top_k", "block", "auto"};
    return names[method <= METHOD_AUTO ? method : METHOD_AUTO];
}

static inline bool compression_selects(enum compression_method method) {
    return method >= METHOD_THRESHOLD && method <= METHOD_BLOCK;
}
