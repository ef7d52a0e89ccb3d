/* The vocabulary of scalar.h for one CUDA thread. The words are scalar.h's own, because a GPU gets
 * its width from threads, and its wide loads from kernels/cuda/groups.cuh. */
#pragma once

#include <stdint.h>

#define VEC_INLINE static __device__ __forceinline__ __attribute__((unused))
#define VEC_WORD VEC_INLINE

/* The simulated driver compiles the kernels for the host, without these. */
#ifdef __CUDA_ARCH__
#define VEC_UNROLL(times) VEC_PRAGMA(unroll times)
#define VEC_HARDWARE_F16

VEC_WORD float v_load_f16(const uint16_t *p) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(*p));
    return x;
}

/* The instruction turns every NaN into 0x7fff, where processors keep the canonical one. */
VEC_WORD void v_store_f16(uint16_t *p, float x) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    *p = x == x ? half : 0x7e00;
}
#endif

#include "kernels/vec/scalar.h"
