/* The 16-bit float formats, worked out from their definitions: nothing is shared with the kernels'
 * bit tricks. */
#pragma once

#include <stdint.h>

#include "kernels/dtype.h"

uint32_t float_bits(float value);
float bits_float(uint32_t bits);

/* Element `i` of an array, exactly. */
float element_get(enum dtype dtype, const void *array, size_t i);

/* Stores the nearest value. As in the kernels, ties go to even in fp16 and away from zero in
 * bf16. */
void element_set(enum dtype dtype, void *array, size_t i, float value);

/* What element_set would keep of `value`. */
float rounded_to(enum dtype dtype, float value);
