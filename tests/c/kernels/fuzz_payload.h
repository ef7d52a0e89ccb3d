/* The decoder's fuzz target, for libFuzzer and for test_payloads.c. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Aborts unless the bytes are refused with the output untouched, or decode to the same bits on
 * every instruction set. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
