/* Runs one call's arithmetic on several threads. Private to libgradd. Any thread. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "kernels/kernels.h"

enum { MOST_THREADS = 16 };

/* How many of the `allowed` threads are worth starting for this many elements; at least 1. */
unsigned threads_for(uint64_t elements, uint64_t allowed);

/* Calls `work` once with each `share` below `threads`. Shares whose threads cannot be started run
 * one after the other. No thread outlives the call, so none spins beside the trainer's own or is
 * lost in a fork. */
void threads_run(unsigned threads, void (*work)(void *context, unsigned share), void *context);

/* The widest instruction set that the processor and $GRADD_ISA allow. */
gradd_code threads_isa(enum isa *out, gradd_error *error);
