/* What the parts of the simulated driver offer each other. One lock guards it all: every call
 * takes it with ENTER(), and queued work runs within some call. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <limits.h>
#include <stdbool.h>

#include "common/util.h"
#include "tests/sim/grid.h"
#include "tests/sim/guests.h"

enum { DEVICES = 2, GRANULE_BITS = 21, GRANULE = 1 << GRANULE_BITS };

#define REQUIRE(condition, otherwise)                                                              \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return (otherwise);                                                                    \
    } while (0)

#define PROPAGATE(call)                                                                            \
    do {                                                                                           \
        const CUresult propagated = (call);                                                        \
        REQUIRE(propagated == CUDA_SUCCESS, propagated);                                           \
    } while (0)

struct range {
    uint64_t start, size;
};

static inline uint64_t range_end(struct range range) { return range.start + range.size; }

static inline bool ranges_overlap(struct range a, struct range b) {
    return a.size && b.size && a.start < range_end(b) && b.start < range_end(a);
}

static inline bool range_holds(struct range outer, struct range inner) {
    return inner.size <= outer.size && inner.start - outer.start <= outer.size - inner.size;
}

static inline void *as_pointer(uint64_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* ---- controls.c ---- */

struct controls {
    char directory[PATH_MAX]; /* empty if there is none */
    uint64_t memory_bytes;
    uint64_t seed;
    double slowdown;
    int driver_version, major, node;
    bool seeded, ignore_waits, posing;
};
extern struct controls controls;

struct counters {
    _Atomic uint64_t launches, pinned_bytes, copy_streams, uploaded_bytes, downloaded_bytes;
};
extern struct counters counters;

struct path {
    char text[PATH_MAX + NAME_MAX];
};

void controls_read(void);
struct path path_of(const char *file);
/* The error that a test has ordered for this call, if any. */
CUresult ordered_failure(const char *symbol);
void count_launch(const char *kernel);

/* ---- call.c ---- */

enum needs { NEEDS_INIT = 1, NEEDS_CONTEXT = 2 | NEEDS_INIT, NEEDS_HEALTH = 4 | NEEDS_INIT };

CUresult call_begin(const char *symbol, unsigned needs);
void call_end(const CUresult *begun);

/* The first line of every call. It holds the lock until the call returns. */
#define ENTER(needs)                                                                               \
    __attribute__((cleanup(call_end))) const CUresult begun = call_begin(__func__, (needs));       \
    REQUIRE(begun == CUDA_SUCCESS, begun)

void mark_initialised(void);
/* The process's sticky error, if it has one. */
CUresult health(void);
/* Explains a sticky error, keeps it, and returns it. */
__attribute__((format(printf, 2, 3))) CUresult fault(CUresult result, const char *format, ...);
_Noreturn void die(const char *reason);
/* Zeroed, and never null. */
void *allocate(size_t size);

/* ---- errors.c ---- */

bool error_is_sticky(CUresult result);

/* ---- devices.c ---- */

/* A device has the same index in every process. Both of these give -1 for one that is hidden. */
int device_index(CUdevice ordinal);
CUdevice device_ordinal(int index);
CUuuid device_uuid(int index);

/* ---- contexts.c ---- */

struct CUctx_st {
    int device; /* its index */
    unsigned references;
    CUstream null_stream;
    double busy_seconds; /* the clock that events read */
};

/* Null if the thread has none, or one that has been released. */
CUcontext context_current(void);

enum kind { KIND_DESTROYED, KIND_ALLOCATION, KIND_STREAM, KIND_EVENT, KIND_MODULE, KIND_FUNCTION };

/* The start of whatever a handle points to. It is never freed, so that a stale handle shows. */
struct object {
    enum kind kind;
    CUcontext context; /* null if it belongs to none */
    struct object *next;
};

void *object_create(enum kind kind, CUcontext context, size_t size);
bool object_is(const void *handle, enum kind kind);
/* It must also belong to the current context. */
bool object_is_here(const void *handle, enum kind kind);

/* ---- allocations.c ---- */

/* False if the handle is none. The handle keeps the fd. */
bool allocation_file(CUmemGenericAllocationHandle handle, int *fd, uint64_t *size);
/* Of the current context. */
bool device_is_full(void);

/* ---- addresses.c ---- */

CUresult addresses_init(void);
/* Whether any of it is set aside for the devices, mapped or not. */
bool is_device_range(struct range range);
/* Where the host finds what the device has there, or null if the device may not use all of it. */
void *device_view(int device, struct range range, bool write);
/* For a kernel: makes the granule usable at its own address until granules_close(). */
bool granule_open(int device, uint64_t address, bool write);
void granules_close(void);

/* ---- pins.c ---- */

/* Fails if the range is pinned in part, or by more than one registration. */
CUresult pins_classify(struct range range, bool *pinned);
void pins_drop(CUcontext context);

/* ---- queue.c ---- */

/* The moment at which a stream has run `count` pieces of work. All zero is long past. */
struct point {
    CUstream stream;
    uint64_t count;
};

struct work {
    struct work *next;
    struct point after;
    void (*run)(const struct work *work, CUstream stream); /* null for a mere wait */
    struct range to, from;                                 /* as the caller named them */
    union {
        struct {
            void *to;
            const void *from;
            _Atomic uint64_t *counter; /* null between devices */
        } copy;
        struct {
            uint32_t *to;
            uint32_t value;
        } fill;
        struct launch launch;
        CUevent event;
    };
    struct {
        struct guest_kernel kernel; /* its `advance` is null once it is done */
        void *to, *from;
    } guest;
    void *data; /* freed with the work */
};

struct CUstream_st {
    struct object object;
    bool blocking, has_copied;
    uint64_t queued, done;
    struct work *first, *last;
    CUstream next_busy;
};

static inline bool point_passed(struct point point) {
    return !point.stream || point.stream->done >= point.count;
}

/* Returns the point at which the work is done. */
struct point queue_add(CUstream stream, struct work work);
/* Runs one piece of the work that the point depends on. False if none is left, or if a guest's
 * kernel is still waiting. */
bool queue_advance(struct point point);
/* Runs all that the point depends on, and nothing else. */
void queue_reach(struct point point);
void queue_drain(CUcontext context);
void queue_run_at_random(void);
/* Whether a queued copy or fill uses any of the range. */
bool queue_uses(struct range range);

/* ---- streams.c ---- */

/* Replaces a name of the null stream with that stream. It must be in the current context. */
CUresult stream_resolve(CUstream *stream);

/* ---- access.c ---- */

/* Between these, each load and store of the kernel is checked for the device. */
void access_begin(int device);
void access_end(void);

/* ---- grid.c ---- */

void grid_run(const struct launch *launch, const void *argument, int device);
/* Ends the running kernel with a sticky error. */
_Noreturn void grid_fault(CUresult result, const char *what, uint64_t address);
