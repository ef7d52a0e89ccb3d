#include "tests/sim/fiber.h"

#ifdef __x86_64__

/* swapcontext() makes a system call, and takes twenty times as long as this. */
__asm__(".pushsection .text\n"
        ".globl fiber_switch\n"
        ".hidden fiber_switch\n"
        ".type fiber_switch, @function\n"
        "fiber_switch:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov (%rsi), %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n"
        ".size fiber_switch, . - fiber_switch\n"
        ".popsection\n");

struct first_frame {
    void *registers[6];
    void (*entry)(void);
    void *return_address;
};

void fiber_prepare(struct fiber *fiber, char *stack, size_t size, void (*entry)(void)) {
    struct first_frame *frame = (struct first_frame *)(stack + size) - 1;
    *frame = (struct first_frame){.entry = entry};
    fiber->stack_pointer = frame;
}

#else

void fiber_prepare(struct fiber *fiber, char *stack, size_t size, void (*entry)(void)) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    fiber->context.uc_link = NULL;
    makecontext(&fiber->context, entry, 0);
}

void fiber_switch(struct fiber *from, struct fiber *to) {
    swapcontext(&from->context, &to->context);
}

#endif
