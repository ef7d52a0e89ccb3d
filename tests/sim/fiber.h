/* Cooperative switching between stacks, within one thread. */
#pragma once

#include <stddef.h>

#ifdef __x86_64__
struct fiber {
    void *stack_pointer;
};
#else
#include <ucontext.h>
struct fiber {
    ucontext_t context;
};
#endif

/* The first switch to it calls `entry`, which must not return. The stack is 16-byte aligned. */
void fiber_prepare(struct fiber *fiber, char *stack, size_t size, void (*entry)(void));
void fiber_switch(struct fiber *from, struct fiber *to);
