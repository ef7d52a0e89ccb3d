/* Picks the vector vocabulary that the build names in VEC_TARGET; scalar.h documents its words. */
#pragma once

#define VEC_INLINE static inline __attribute__((always_inline, unused))

#ifndef VEC_TARGET
#define VEC_TARGET "kernels/vec/scalar.h"
#endif
#include VEC_TARGET
