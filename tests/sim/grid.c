/* Runs a kernel's threads, one at a time. Each warp runs as far as it can before the next starts,
 * blocks run backwards, and every other block runs its threads backwards too, so that a kernel
 * which counts on any order goes wrong. */
#include <fenv.h>
#include <inttypes.h>
#include <string.h>

#include "tests/sim/fiber.h"
#include "tests/sim/parts.h"

enum { STACK_BYTES = 1 << 16, CACHE_LINE = 64, MAX_ARGUMENT_BYTES = 4096 };

enum state { NEW, READY, AT_WARP, AT_BLOCK, EXITED };

struct thread {
    enum state state;
    uint32_t mask; /* the rest are warp_exchange()'s */
    unsigned source;
    uint64_t brought, received;
    struct fiber fiber;
};

struct coordinates coordinates;

/* These two are static because a kernel may use the library's own memory, and no other on the
 * host. The odd line keeps the stacks' tops from competing for the same cache sets. */
static _Alignas(CACHE_LINE) char stacks[MAX_BLOCK_THREADS][STACK_BYTES + 5 * CACHE_LINE];
static _Alignas(CACHE_LINE) char parameter[MAX_ARGUMENT_BYTES];

static const struct kernel *kernel;
static struct thread threads[MAX_BLOCK_THREADS];
static struct fiber scheduler;
static struct {
    CUresult result;
    const char *what;
    uint64_t address;
} failure;

static struct thread *running(void) { return &threads[coordinates.thread.x]; }
static bool backwards(void) { return coordinates.block.x % 2; }

static void stop(enum state state) {
    running()->state = state;
    fiber_switch(&running()->fiber, &scheduler);
}

void block_barrier(void) { stop(AT_BLOCK); }

/* The scheduler reports it, because printing takes more stack than a thread has. */
void grid_fault(CUresult result, const char *what, uint64_t address) {
    failure.result = result;
    failure.what = what;
    failure.address = address;
    stop(EXITED);
    __builtin_unreachable();
}

uint64_t warp_exchange(uint32_t mask, uint64_t value, unsigned source) {
    if (!(mask >> coordinates.thread.x % WARP_LANES & 1))
        grid_fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "is not in its own mask", mask);
    struct thread *thread = running();
    thread->mask = mask;
    thread->source = source;
    thread->brought = value;
    stop(AT_WARP);
    return thread->received;
}

/* A thread that exits leaves its stack to the next of its warp, so only waiting costs a switch. */
static void run_threads(void) {
    for (;;) {
        kernel->run(parameter);
        const unsigned own = coordinates.thread.x;
        const unsigned next = backwards() ? own - 1 : own + 1;
        if (next / WARP_LANES != own / WARP_LANES || threads[next].state != NEW)
            stop(EXITED);
        threads[own].state = EXITED;
        coordinates.thread.x = next;
    }
}

static void resume(unsigned index) {
    struct thread *thread = &threads[index];
    if (thread->state == NEW)
        fiber_prepare(&thread->fiber, stacks[index], sizeof stacks[index], run_threads);
    else if (thread->state != READY)
        return;
    coordinates.thread.x = index;
    fiber_switch(&scheduler, &thread->fiber);
}

/* Completes the exchange among the lanes of `mask`, if all that have not exited are there. */
static bool exchange(struct thread *warp, uint32_t mask) {
    uint32_t present = 0;
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        if (!(mask >> lane & 1) || warp[lane].state == EXITED)
            continue;
        if (warp[lane].state != AT_WARP || warp[lane].mask != mask)
            return false;
        present |= UINT32_C(1) << lane;
    }
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        if (!(present >> lane & 1))
            continue;
        const unsigned source = warp[lane].source;
        /* What comes from an absent lane is undefined. */
        warp[lane].received = present >> source & 1 ? warp[source].brought : UINT64_MAX;
        warp[lane].state = READY;
    }
    return true;
}

static void run_warp(unsigned first) {
    struct thread *warp = &threads[first];
    for (bool released = true; released;) {
        for (unsigned i = 0; i < WARP_LANES && !failure.result; i++)
            resume(first + (backwards() ? WARP_LANES - 1 - i : i));
        released = false;
        for (unsigned lane = 0; lane < WARP_LANES && !failure.result; lane++)
            released |= warp[lane].state == AT_WARP && exchange(warp, warp[lane].mask);
    }
}

/* Returns whether any thread was waiting. */
static bool open_barrier(unsigned count) {
    bool opened = false;
    for (unsigned i = 0; i < count && !failure.result; i++) {
        if (threads[i].state == AT_BLOCK) {
            threads[i].state = READY;
            opened = true;
        } else if (threads[i].state == AT_WARP) {
            coordinates.thread.x = i;
            failure.result = CUDA_ERROR_LAUNCH_TIMEOUT;
            failure.what = "waits forever for the lanes";
            failure.address = threads[i].mask;
        }
    }
    return opened && !failure.result;
}

static void run_block(unsigned count) {
    const unsigned warps = divide_up(count, WARP_LANES);
    for (unsigned i = 0; i < warps * WARP_LANES; i++)
        threads[i].state = i < count ? NEW : EXITED;
    do
        for (unsigned i = 0; i < warps; i++)
            run_warp((backwards() ? warps - 1 - i : i) * WARP_LANES);
    while (open_barrier(count));
}

void grid_run(const struct launch *launch, const void *argument, int device) {
    kernel = launch->kernel;
    memcpy(parameter, argument, kernel->argument_size);
    coordinates.block_size.x = launch->threads;
    coordinates.grid_size.x = launch->blocks;
    fenv_t callers; /* a GPU does not flush denormals because the host's thread does */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    access_begin(device);
    for (unsigned left = launch->blocks; left && !failure.result; left--) {
        coordinates.block.x = left - 1;
        run_block(launch->threads);
    }
    access_end();
    fesetenv(&callers);
    if (failure.result)
        fault(failure.result, "in %s, thread %u of block %u %s %#" PRIx64, kernel->name,
              coordinates.thread.x, coordinates.block.x, failure.what, failure.address);
}
