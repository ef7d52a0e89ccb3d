/* Checks each load and store of a kernel. The kernels are compiled with two sanitizers, without
 * their runtimes: these are the functions that the compiler calls. */
#include <string.h>

#include "tests/sim/parts.h"

/* NOLINTBEGIN(bugprone-reserved-identifier) */

/* From the linker: this library, which holds the kernels' stacks, constants and shared memory. */
extern __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

enum { REMEMBERED = 256 };

static int running_on;
/* Granules that this kernel has read, and written. */
static uint64_t allowed[2][REMEMBERED];

void access_begin(int device) {
    running_on = device;
    memset(allowed, 0xff, sizeof allowed);
}

void access_end(void) { granules_close(); }

__attribute__((cold, noinline)) static void admit(uint64_t address, bool write) {
    if (!granule_open(running_on, address, write))
        grid_fault(CUDA_ERROR_ILLEGAL_ADDRESS, write ? "may not write" : "may not read", address);
    const uint64_t granule = address >> GRANULE_BITS;
    allowed[write][granule % REMEMBERED] = granule;
}

static inline void check(uint64_t address, bool write) {
    const uint64_t granule = address >> GRANULE_BITS;
    if (allowed[write][granule % REMEMBERED] != granule &&
        (address < (uintptr_t)__ehdr_start || address >= (uintptr_t)_end))
        admit(address, write);
}

#define HOOK(name, ...)                                                                            \
    void name(__VA_ARGS__);                                                                        \
    void name(__VA_ARGS__)

/* These accesses are aligned, so each lies within one granule. */
#define HOOKS_OF_SIZE(size)                                                                        \
    HOOK(__asan_load##size##_noabort, uint64_t address) { check(address, false); }                 \
    HOOK(__asan_store##size##_noabort, uint64_t address) { check(address, true); }

HOOKS_OF_SIZE(1)
HOOKS_OF_SIZE(2)
HOOKS_OF_SIZE(4)
HOOKS_OF_SIZE(8)
HOOKS_OF_SIZE(16)

HOOK(__asan_loadN_noabort, uint64_t address, size_t size) {
    check(address, false);
    check(address + size - 1, false);
}

HOOK(__asan_storeN_noabort, uint64_t address, size_t size) {
    check(address, true);
    check(address + size - 1, true);
}

HOOK(__asan_handle_no_return, void) {}

HOOK(__ubsan_handle_type_mismatch_v1, const void *site, uint64_t address) {
    (void)site;
    grid_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "uses the misaligned address", address);
}

/* NOLINTEND(bugprone-reserved-identifier) */
