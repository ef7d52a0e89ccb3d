/* The element types of weights and gradients. */
#pragma once

#include <stddef.h>

enum dtype { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_COUNT };

#ifdef __CUDACC__
#define DTYPE_INLINE static inline __host__ __device__
#else
#define DTYPE_INLINE static inline
#endif

DTYPE_INLINE size_t dtype_size(enum dtype dtype) { return dtype == DTYPE_F32 ? 4 : 2; }

/* Bytes per element that a weight needs beside itself to make up its fp32 master: nothing for
 * fp32, a 16-bit remainder for bf16, a whole copy for fp16. All-zero bytes mean "the master is the
 * weight" in each case. */
DTYPE_INLINE size_t master_size(enum dtype dtype) {
    return dtype == DTYPE_F32 ? 0 : dtype == DTYPE_BF16 ? 2 : 4;
}
