/* Picks the vector vocabulary that the build names in VEC_TARGET; scalar.h documents its words. */
#pragma once

#define VEC_PRAGMA(text) _Pragma(#text)

#ifndef VEC_TARGET
#define VEC_TARGET "kernels/vec/scalar.h"
#endif
#include VEC_TARGET

/* A target with a compiler of its own has spelled these already. */
#ifndef VEC_INLINE
#define VEC_INLINE static inline __attribute__((always_inline, unused))
#endif
#ifndef VEC_UNROLL
#define VEC_UNROLL(times) VEC_PRAGMA(GCC unroll times)
#endif
