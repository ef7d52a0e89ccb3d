/* Small helpers that every part uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)

static inline void cleanup_free(void *pointer) { free(*(void **)pointer); }
#define AUTO_FREE __attribute__((cleanup(cleanup_free)))

static inline void cleanup_close(const int *fd) {
    if (*fd >= 0)
        close(*fd);
}
#define AUTO_CLOSE __attribute__((cleanup(cleanup_close)))

/* Takes an fd away from AUTO_CLOSE. */
static inline int take_fd(int *fd) {
    const int taken = *fd;
    *fd = -1;
    return taken;
}

/* `array` is the address of a pointer, which is left as it is on failure. */
static inline bool resize(void *array, uint64_t count, size_t size) {
    void *resized = reallocarray(*(void **)array, count + 1, size);
    if (resized)
        *(void **)array = resized;
    return resized != NULL;
}

static inline uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t divide_up(uint64_t x, uint64_t unit) { return (x + unit - 1) / unit; }
static inline uint64_t round_up(uint64_t x, uint64_t unit) { return divide_up(x, unit) * unit; }

/* Since 1970, for times that other nodes compare with theirs. */
static inline double calendar_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
